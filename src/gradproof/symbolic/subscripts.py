"""What may be a subscript: arithmetic on indices, and whole numbers that are computed from values."""

from collections.abc import Mapping

from sympy import Expr

from .formula import Argument, Array, Definition
from .functions import Floor, Round, Sign
from .indices import is_integral, is_subscript, keeps_whole
from .nodes import Amax, Amin, Element, Prod, Stop, Sum, Surrogate, Where, names_in, rebuilt


def floored(expr: Expr, arrays: Mapping[str, Array]) -> Expr:
    """`expr` with a floor on each part that is computed from values and can only be whole, such as `round(x[i])`.

    Arithmetic on indices alone gets none: it would be done in floats, where a subscript has it exactly.
    """
    if is_subscript(expr):
        return expr
    if keeps_whole(expr, lambda part: True):
        return rebuilt(expr, lambda part: floored(part, arrays))
    return Floor(expr) if _is_whole(expr, arrays, {}) and _reads_values(expr, arrays) else expr


def unfloored(subscript: Expr, arrays: Mapping[str, Array]) -> Expr:
    """For printing: without the floors that `floored` would put back."""

    def bare(part: Expr) -> Expr:
        if isinstance(part, Floor):
            return part.args[0] if floored(part.args[0], arrays) == part else part
        return rebuilt(part, bare) if keeps_whole(part, lambda each: True) else part

    if is_integral(subscript) or not is_subscript(subscript):
        return subscript
    return shorter if floored(shorter := bare(subscript), arrays) == subscript else subscript


def _is_whole(expr: Expr, arrays: Mapping[str, Array], known: dict[str, bool]) -> bool:
    """`known` holds the definitions met so far. A recurrence is whole if each step is, given that the earlier are."""

    def is_whole(part: Expr) -> bool:
        return _is_whole(part, arrays, known)

    if isinstance(expr, Element) and isinstance(definition := arrays.get(expr.name), Definition):
        if expr.name not in known:
            known[expr.name] = True
            known[expr.name] = definition.written is not None and is_whole(definition.body)  # else only announced
        return known[expr.name]
    if isinstance(expr, Sum | Prod | Amax | Amin | Stop | Surrogate):
        return is_whole(expr.args[0])
    if isinstance(expr, Where):
        return all(map(is_whole, expr.args[1:]))
    return isinstance(expr, Round | Sign) or is_subscript(expr) or keeps_whole(expr, is_whole)


def _reads_values(expr: Expr, arrays: Mapping[str, Array]) -> bool:
    seen, waiting = set[str](), set(names_in(expr))
    while waiting:
        seen.add(name := waiting.pop())
        array = arrays.get(name)
        if isinstance(array, Argument) and array.kind != "index":
            return True
        waiting |= names_in(array.body) - seen if isinstance(array, Definition) else set()
    return False
