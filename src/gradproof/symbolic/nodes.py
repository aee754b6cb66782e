"""The SymPy nodes of index notation.

SymPy's own `Sum`, `Piecewise` and `Indexed` capture indices and move them out of their sums, so the engine has its
own. To SymPy's algebra each is an opaque factor. Only `indices.substitute` may replace an index.
"""

import operator
from collections.abc import Callable
from decimal import Decimal
from functools import lru_cache
from typing import Any, Self, cast

import sympy
from sympy import Expr, S, Symbol


def size_symbol(name: str, *, may_be_zero: bool = False) -> Symbol:
    return Symbol(name, integer=True, nonnegative=True) if may_be_zero else Symbol(name, integer=True, positive=True)


BATCH = size_symbol("...")
"""The number of entries in the axes written `...`, which a formula sees as one axis."""


class _Ranged(Symbol):
    """A name for integers in `range(size)`."""

    __slots__ = ("sentinel", "size")
    size: Expr
    sentinel: int | None

    def __new__(cls, name: str, size: Expr, sentinel: int | None = None) -> Self:
        self: Self = Symbol.__xnew__(cls, name, integer=True, nonnegative=True)
        self.size, self.sentinel = sympy.sympify(size, strict=True), sentinel
        return self

    def _hashable_content(self) -> tuple[Any, ...]:
        return (self.name, self.size, str(self.sentinel))

    def __getnewargs_ex__(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        return (self.name, self.size, self.sentinel), {}


class Index(_Ranged):
    """An index and the size that it runs over."""


class Choices(_Ranged):
    """The label of an `index` argument, whose entries are in `range(size)` or equal the sentinel."""

    __slots__ = ("sizes",)
    sizes: tuple[Expr, ...]
    """Those of the argument's own subscripts. Off these, an entry is in no range."""

    def __new__(cls, name: str, size: Expr, sentinel: int | None, sizes: tuple[Expr, ...]) -> Self:
        self = super().__new__(cls, name, size, sentinel)
        self.sizes = sizes
        return self

    def _hashable_content(self) -> tuple[Any, ...]:
        return (*super()._hashable_content(), sympy.Tuple(*self.sizes))

    def __getnewargs_ex__(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        return (self.name, self.size, self.sentinel, self.sizes), {}


class Literal(Symbol):
    """A number with the digits that its author typed. Only as-written expressions hold one."""

    @property
    def value(self) -> Expr:
        return sympy.Rational(*Decimal(self.name).as_integer_ratio())


class MissingRule(NotImplementedError):
    """A node has no row in `functions` or `reducers`. No stage falls back on a default."""

    def __init__(self, node: Expr) -> None:
        super().__init__(f"there is no rule for {type(node).__name__}")


class Node(Expr):
    is_commutative = True
    is_number = False

    def __new__(cls, *args: Any, evaluate: bool = True) -> Any:
        args = tuple(arg if isinstance(arg, Expr) else sympy.sympify(arg, strict=True) for arg in args)
        folded = cls.fold(*args) if evaluate else None
        return Expr.__new__(cls, *args) if folded is None else folded

    @classmethod
    def fold(cls, *args: Any) -> Expr | None:
        """A simpler expression of the same value, if there is an obvious one."""
        return None

    def _sympystr(self, printer: Any) -> str:
        # SymPy sorts by `str`, and would take our Sum for its own.
        return f"{type(self).__name__}({printer.stringify(self.args, ', ')})"


class Element(Node):
    """`x[i, j]`: one entry of a named array. A scalar has no subscripts."""

    @property
    def name(self) -> str:
        return str(self.args[0].name)

    @property
    def subscripts(self) -> tuple[Expr, ...]:
        return tuple(self.args[1:])

    @property
    def choices(self) -> Choices | None:
        """The range of the values, for an entry of an `index` argument."""
        return self.args[0] if isinstance(self.args[0], Choices) else None

    @property
    def free_symbols(self) -> set[Symbol]:
        return set().union(*(subscript.free_symbols for subscript in self.subscripts))


def element(name: str, subscripts: tuple[Expr, ...] = ()) -> Element:
    return cast(Element, Element(Symbol(name), *subscripts))


class Reduction(Node):
    """`Reduction(body, *indices)` binds the indices in the body."""

    @classmethod
    def fold(cls, *args: Any) -> Expr | None:
        return args[0] if len(args) == 1 else None

    @property
    def body(self) -> Expr:
        return self.args[0]

    @property
    def indices(self) -> tuple[Index, ...]:
        return tuple(self.args[1:])

    @property
    def free_symbols(self) -> set[Symbol]:
        return set(self.body.free_symbols) - set(self.indices)


class Sum(Reduction):
    @classmethod
    def fold(cls, *args: Any) -> Expr | None:
        return S.Zero if args[0] is S.Zero else super().fold(*args)


class Mean(Reduction):
    """Only as-written expressions hold one: evaluated, it is a sum over the count."""

    @classmethod
    def fold(cls, *args: Any) -> Expr:
        return Sum(*args) / sympy.Mul(*(index.size for index in args[1:]))


class Amax(Reduction):
    pass


class Amin(Reduction):
    pass


class Prod(Reduction):
    @classmethod
    def fold(cls, *args: Any) -> Expr | None:
        return S.One if args[0] is S.One else super().fold(*args)


class LogDet(Reduction):
    """`LogDet(entry, row, column)`: the logarithm of the absolute value of a square matrix's determinant."""


class Picked(Node):
    """`Picked(entry, i, j)`: the body of an `Inverse`, and nothing else. Its indices are in neither i nor j."""


class Inverse(Reduction):
    """`Inverse(Picked(entry, i, j), row, column)`: entry `[i, j]` of the inverse of a square matrix."""

    @property
    def entry(self) -> Expr:
        """Of the matrix that is inverted."""
        return self.body.args[0]

    @property
    def subscripts(self) -> tuple[Expr, ...]:
        return tuple(self.body.args[1:])


class Det(Reduction):
    """`Det(entry, row, column)`. Only conditions hold one: a singular matrix has no inverse and no logarithm."""

    @classmethod
    def of(cls, node: LogDet | Inverse) -> Expr:
        return cls(node.entry if isinstance(node, Inverse) else node.body, *node.indices, evaluate=False)


class Delta(Node):
    """The Kronecker delta of two integer expressions."""

    @classmethod
    def fold(cls, *args: Any) -> Expr | None:
        gap = args[0] - args[1]
        if gap.is_Number:
            return S.One if gap is S.Zero else S.Zero
        return Expr.__new__(cls, *sorted(args, key=lambda side: (not isinstance(side, Index), side.sort_key())))


COMPARISONS: dict[str, Callable[[Any, Any], Any]] = {
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "==": operator.eq,
    "!=": operator.ne,
}


class Compare(Node):
    """`left >= right` and the like: the test of a `Where`, or an assumption. Build one with `compare`."""

    @property
    def operator(self) -> str:
        return str(self.args[0].name)

    @property
    def left(self) -> Expr:
        return self.args[1]

    @property
    def right(self) -> Expr:
        return self.args[2]

    @property
    def free_symbols(self) -> set[Symbol]:
        return set(self.left.free_symbols | self.right.free_symbols)


def compare(left: Expr | int, symbol: str, right: Expr | int) -> Compare:
    return cast(Compare, Compare(Symbol(symbol), left, right))


class Where(Node):
    """`Where(test, taken, otherwise)`. The branch not taken has no effect, even if it is NaN."""

    @classmethod
    def fold(cls, *args: Any) -> Expr | None:
        test, taken, otherwise = args
        if taken == otherwise:
            return taken
        if test.left.is_Rational and test.right.is_Rational:
            return taken if COMPARISONS[test.operator](test.left, test.right) else otherwise
        return None


class Chain(Node):
    """Brackets that SymPy cannot open, around terms to be added from left to right. Only code generation has these."""


def is_bracket(expr: Expr) -> bool:
    return isinstance(expr, Chain) and len(expr.args) == 1


class Stop(Node):
    """The value of its argument, with no gradient."""


class Surrogate(Node):
    """`Surrogate(value, stand_in)`: the value of the first with the gradient of the second."""


class Diff(Node):
    """`Diff(expression, element)`, in claims: a Jacobian entry."""


class Expect(Node):
    """In claims: the expectation over the noise."""


def rebuilt(expr: Expr, change: Callable[[Expr], Expr]) -> Expr:
    """`expr` with `change` applied to each child. The caller answers for index binding."""
    args = tuple(change(arg) for arg in expr.args)
    return expr if args == expr.args else expr.func(*args)


@lru_cache(maxsize=16384)
def parts_of(expr: Expr, kind: type) -> frozenset[Any]:
    """As `expr.atoms(kind)`, but a part that long expressions share is gone through once."""
    return frozenset([expr] * isinstance(expr, kind)).union(*(parts_of(arg, kind) for arg in expr.args))


@lru_cache(maxsize=16384)
def names_in(expr: Expr) -> frozenset[str]:
    """The arrays that `expr` reads."""
    return frozenset([expr.name] if isinstance(expr, Element) else []).union(*map(names_in, expr.args))


@lru_cache(maxsize=4096)
def evaluated(expr: Expr) -> Expr:
    """An as-written expression in SymPy's normal form."""
    if isinstance(expr, Literal):
        return expr.value
    return expr.func(*map(evaluated, expr.args)) if expr.args else expr
