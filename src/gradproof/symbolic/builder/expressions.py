"""What makes an expression valid, and the limits on its numbers."""

from collections.abc import Collection, Mapping, Sequence
from functools import lru_cache

import sympy
from sympy import Expr, S

from ...errors import UsageError
from ..formula import Argument, Array, Let
from ..functions import RULES, Polygamma
from ..indices import free_indices, is_integral, is_subscript
from ..nodes import (
    BATCH,
    Compare,
    Delta,
    Det,
    Diff,
    Element,
    Expect,
    Index,
    Inverse,
    Literal,
    LogDet,
    Picked,
    Reduction,
    Stop,
    Surrogate,
    Where,
)
from ..notation import show
from ..reducers import REDUCERS

MAX_EXPONENT = 1000
MAX_NUMBER_BITS = 1200
"""Numbers are exact, so `9^9^9` would take hours; and generated code must hold each in a float."""
MAX_FACTORS = 24
"""The second derivative of a product grows with the cube of its length."""
MAX_ORDER = 30
"""Of polygamma. Its derivatives hold the factorial of two more, which must fit in float32."""
MAX_PARTS, MAX_LEVELS = 20_000, 100
"""Of an expression that is larger than its text."""
SPLIT_HINT = "Give a part of it a definition of its own."

REDUCTIONS = {reducer.name: node for node, reducer in REDUCERS.items()}
OF_MATRICES = (Det, LogDet, Inverse)
FUNCTIONS = {rule.name: node for node, rule in reversed(RULES.items()) if not rule.is_internal}
FORMS = {"where": Where, "delta": Delta, "stop": Stop, "surrogate": Surrogate, "diff": Diff, "expect": Expect}
ARITIES = {name: RULES[node].arity for name, node in FUNCTIONS.items()}
ARITIES |= {"sqrt": 1, "where": 3, "delta": 2, "stop": 1, "surrogate": 2, "diff": 2, "expect": 1}
CALLABLE = (*REDUCTIONS, *ARITIES)
_NAMES = {node: name for name, node in (FUNCTIONS | FORMS).items()} | {sympy.Abs: "abs"}


class Invalid(UsageError):
    """A part that cannot go into a formula. The parser adds the place in the text."""

    def __init__(self, cause: str, hint: str = "", about: str = "") -> None:
        super().__init__(f"{cause}. {hint}".strip())
        self.cause, self.hint = cause, hint
        self.about = about
        """The name at fault, if it is not the one being added."""


def require_valid(
    expr: Expr, arrays: Mapping[str, Array], symbols: Collection[Expr], *, in_claim: bool = False
) -> None:
    """`expr` is a value, made of the language's nodes, these arrays, and these sizes and constants."""
    children = expr.args
    if isinstance(expr, Element):
        if expr.name not in arrays or arrays[expr.name].at(*expr.subscripts) != expr:
            raise Invalid(f"unknown name {expr.name}")
        require_rank(expr.name, len(arrays[expr.name].sizes), len(expr.subscripts))
        children = tuple(map(as_subscript, expr.subscripts))
    elif isinstance(expr, Det):
        hint = "Its absolute value is exp(logdet(p, q, A[p, q]))."
        raise Invalid(f"det can be used only in assume {usage('det')} != 0", hint)
    elif isinstance(expr, Reduction) and type(expr) in REDUCERS:
        require_indices(expr.indices)
        if isinstance(expr, OF_MATRICES):
            require_square(REDUCERS[type(expr)].name, expr.indices)
        if isinstance(expr, Inverse):
            is_picked = isinstance(expr.body, Picked) and len(expr.subscripts) == 2
            if not is_picked or free_indices(sympy.Tuple(*expr.subscripts)) & set(expr.indices):
                raise Invalid("an inverse takes two subscripts, in which its own indices do not stand")
            children = (expr.entry, *map(as_subscript, expr.subscripts), *expr.indices)
    elif type(expr) in _NAMES:
        require_arity(_NAMES[type(expr)], len(children))
        require_valid_form(expr, arrays, in_claim=in_claim)
        if isinstance(expr, Where):
            children = (*sides_of(children[0]), *children[1:])
    elif isinstance(expr, Index):
        children = (as_size(expr.size),)
    elif expr.is_Symbol:
        if not isinstance(expr, Literal) and expr not in symbols:
            raise Invalid(f"unknown name {expr.name}")
    elif not (expr.is_Add or expr.is_Mul or expr.is_Pow or expr.is_Rational or expr in (S.Pi, S.Exp1)):
        raise Invalid(f"{type(expr).__name__} is not a value in the formula language")
    for child in children:
        require_valid(child, arrays, symbols, in_claim=in_claim)


def sides_of(test: Expr) -> tuple[Expr, Expr]:
    if not isinstance(test, Compare):
        raise Invalid("expected a comparison here, such as x[i] > 0")
    return test.left, test.right


def require_rank(name: str, rank: int, given: int) -> None:
    if rank != given:
        takes = {0: "no subscripts", 1: "1 subscript"}.get(rank, f"{rank} subscripts")
        raise Invalid(f"{name} takes {takes}, but has {given} here")


def require_arity(name: str, given: int) -> None:
    if given != (arity := ARITIES[name]):
        hint = f"To reduce over an index, use a{name}." if f"a{name}" in REDUCTIONS else ""
        raise Invalid(f"{name} takes {arity} argument{'s' * (arity > 1)}, not {given}", hint)


def require_indices(indices: Collection[Expr]) -> None:
    if not all(isinstance(index, Index) for index in indices):
        raise Invalid("expected the name of an index here")
    require_distinct([index.name for index in indices])


def require_square(name: str, indices: Sequence[Index]) -> None:
    if len(indices) != 2:
        raise Invalid(f"{name} takes the indices of a row and a column, then the entry", f"Write {usage(name)}.")
    if indices[0].size != indices[1].size:
        raise Invalid(f"{name} needs a square matrix, not {' by '.join(show(index.size) for index in indices)}")


def usage(reduction: str) -> str:
    if REDUCTIONS.get(reduction) in OF_MATRICES:
        return f"{reduction}(p, q, A[p, q])" + "[i, j]" * (REDUCTIONS[reduction] is Inverse)
    return f"{reduction}(i, x[i])"


def require_distinct(names: list[str]) -> None:
    for name in names:
        if names.count(name) > 1:
            raise Invalid(f"index {name} is listed twice")


def require_valid_form(call: Expr, arrays: Mapping[str, Array], *, in_claim: bool) -> None:
    if isinstance(call, Diff | Expect) and not in_claim:
        raise Invalid(f"{_NAMES[type(call)]} can be used only in a claim")
    if isinstance(call, Delta) and not all(is_subscript(value_of(arg)) for arg in call.args):
        raise Invalid("delta compares indices", "For values, write where(a == b, 1, 0).")
    if isinstance(call, Diff):
        target = arrays.get(call.args[1].name) if isinstance(call.args[1], Element) else None
        if target is None or isinstance(target, Let) or (isinstance(target, Argument) and target.kind != "input"):
            raise Invalid("diff needs an entry of an input or of a definition here")
    if isinstance(call, Polygamma) and not ((order := value_of(call.args[0])).is_Integer and 0 <= order <= MAX_ORDER):
        raise Invalid(f"the order of polygamma is a numeral from 0 to {MAX_ORDER}", "Write polygamma(1, x[i]).")


def as_subscript(written: Expr) -> Expr:
    if not is_subscript(subscript := value_of(written)):
        hint = "A subscript is built from indices, sizes, whole numbers, arguments declared with index, and floor(...)."
        raise Invalid(f"{show(subscript)} cannot be a subscript", hint)
    return subscript


def as_size(written: Expr) -> Expr:
    size = value_of(written)
    is_whole = is_integral(size) and not size.has(Element) and not free_indices(size)
    if not is_whole or size.is_nonpositive or (size.has(BATCH) and size != BATCH):
        raise Invalid(f"{show(size)} is not a size", "A size is a positive whole number.")
    return sympy.expand(size)


@lru_cache(maxsize=4096)
def value_of(written: Expr) -> Expr:
    """The as-written expression in SymPy's normal form, if its numbers are within the limits."""
    if isinstance(written, Literal):
        return written.value
    if not written.args:
        return written
    args = [value_of(arg) for arg in written.args]
    if written.is_Pow and args[1].is_Rational and max(abs(args[1].p), args[1].q) > MAX_EXPONENT**2:
        raise Invalid("an exponent has too many digits")
    if written.is_Pow and args[1].is_Rational and abs(args[1]) > MAX_EXPONENT:
        raise Invalid(f"an exponent is larger than {MAX_EXPONENT}")
    value = written.func(*args)
    if any(map(_is_not_real, (value, *value.args))):
        raise Invalid(f"{show(written, as_written=True)[:60]} is not a real number")
    if value.is_Mul and len(value.args) > MAX_FACTORS:
        raise Invalid(f"a product has more than {MAX_FACTORS} factors", SPLIT_HINT)
    for number in (value, *value.args):
        if number.is_Rational and not _fits_a_float(number):
            raise Invalid("a number is too large, too small or too long for a float")
    return value


def is_too_large(expr: Expr) -> bool:
    """For later stages, which recurse over it and go through a shared part at each of its places."""
    level, parts = [expr], 0
    for _ in range(MAX_LEVELS):
        if (parts := parts + len(level)) > MAX_PARTS:
            break
        level = [arg for part in level for arg in part.args]
    return bool(level)


def _fits_a_float(number: Expr) -> bool:
    return max(number.p.bit_length(), number.q.bit_length()) <= MAX_NUMBER_BITS and bool(abs(number) < 2**1024)


def _is_not_real(part: Expr) -> bool:
    return bool(part.is_number and (part is S.NaN or part.is_real is False))
