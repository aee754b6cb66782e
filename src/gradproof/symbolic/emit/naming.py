"""Python names for a formula's names, and its text as comments."""

import ast
import builtins
import json
import keyword
import textwrap
import unicodedata
from typing import Any

from sympy import Expr, Symbol

from ..functions import RULES, Floor, in_simpler_terms
from ..indices import fresh_name
from ..nodes import BATCH
from ..notation import Notation

_TAKEN = frozenset([*keyword.kwlist, "np", "scipy", "torch", "math", "ctx", "Array", "Function", "Backward"])
_TAKEN |= {"jax", "jnp", "forward", "backward", "jvp", "double_backward", "min", "max", "abs", "float"}
COMMENT_WIDTH = 114
WANTED = "wanted gradients"
"""The key of the keyword that selects them. No name of a formula has a space."""


class Ceiling(Symbol):  # type: ignore[misc]
    """The first whole number above the absolute value of the constant of this name, or above `cap` if that is less."""

    __slots__ = ("cap",)
    cap: Expr

    def __new__(cls, name: str, cap: Expr) -> "Ceiling":
        self: Ceiling = Symbol.__xnew__(cls, name, integer=True, nonnegative=True)
        self.cap = cap
        return self

    def _hashable_content(self) -> tuple[Any, ...]:
        return self.name, self.cap


class Names(dict[str, str]):
    """Gives each name a distinct Python identifier on first use, and the same one afterwards."""

    def __init__(self, known: dict[str, str] | None = None) -> None:
        super().__init__(known or {})
        self.taken: set[str] = set()

    def __missing__(self, name: str) -> str:
        self[name] = self.fresh({BATCH.name: "batch_size", WANTED: "wanted"}.get(name, name))
        return self[name]

    def fresh(self, wanted: str) -> str:
        # Python reads identifiers in this form, so two that differ in the formula can be one to it.
        wanted = unicodedata.normalize("NFKC", wanted)
        wanted = f"v{wanted}" if wanted.startswith("_") else f"{wanted}_" if wanted in _TAKEN else wanted
        name = fresh_name(wanted, self.taken)
        self.taken.add(name)
        return name

    def copy(self) -> "Names":
        twin = Names(self)
        twin.taken = set(self.taken)
        return twin

    def of_sizes(self, expr: Expr) -> str:
        """An expression in sizes, or a test of them, as Python on ints."""
        return str(_SizePrinter(self).doprint(expr))


class _SizePrinter(Notation):
    def __init__(self, names: Names) -> None:
        super().__init__({}, as_written=False)
        self._names = names

    def _print(self, expr: Expr, **options: Any) -> str:
        if isinstance(expr, Ceiling):
            return f"(math.floor(min({self._print(expr.cap)}, abs({self._names[expr.name]}))) + 1)"
        if isinstance(expr, Floor):
            top, bottom = expr.args[0].as_numer_denom()
            divisor = self._print(bottom) if bottom.is_number else f"({self._print(bottom)} or 1)"
            return f"({self._tight(top, 'Div')} // {divisor})"
        if type(expr) in RULES and not hasattr(builtins, RULES[type(expr)].name):
            return self._print(in_simpler_terms(expr))
        return self._names[expr.name] if expr.is_Symbol else super()._print(expr, **options)

    def _print_Pow(self, power: Expr, rational: bool = False) -> str:
        return f"{self._tight(power.base, 'Pow')} ** {power.exp}"


def names_used(source: str) -> set[str]:
    return {node.id for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Name)}


def comment(text: str) -> str:
    lines = textwrap.wrap(text, COMMENT_WIDTH, subsequent_indent="    ", break_long_words=False, break_on_hyphens=False)
    return "\n".join(f"# {line}" for line in lines)


def quoted(*texts: str) -> str:
    return ", ".join(json.dumps(text, ensure_ascii=False) for text in texts)
