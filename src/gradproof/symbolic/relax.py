"""Variants of a formula that have its values: with its declared gradient made true, or with other slopes at kinks."""

from dataclasses import replace

from sympy import Expr

from .formula import Formula, as_written
from .functions import OTHER_CLIPS, Clip
from .indices import fresh_name
from .nodes import Chain, Element, Stop, Surrogate, element, evaluated, names_in, rebuilt
from .numerics.arrange import arranged, grouped


def relaxed(formula: Formula) -> Formula:
    """Freeze each stop at the point, and make each surrogate its stand-in plus a constant.

    The result takes the arguments, then the inputs at the point.
    """
    formula = arranged(formula)
    at_point: dict[str, str] = {}
    for array in formula.differentiable:
        at_point[array.name] = fresh_name(f"{array.name}_at_point", {*formula.names, *at_point.values()})

    def frozen(expr: Expr) -> Expr:
        if isinstance(expr, Element) and expr.name in at_point:
            return element(at_point[expr.name], expr.subscripts)
        return rebuilt(expr, frozen)

    def moving(expr: Expr) -> Expr:
        if isinstance(expr, Stop):
            return frozen(expr.args[0])
        if isinstance(expr, Surrogate):
            value, stand_in = expr.args
            return Chain(grouped(moving(stand_in)), -grouped(frozen(stand_in)), frozen(value))
        return rebuilt(expr, moving)

    return replace(
        formula,
        arguments=(
            *formula.arguments,
            *(replace(each, name=at_point[each.name], kind="data") for each in formula.inputs),
        ),
        definitions=(
            *(
                replace(each, name=at_point[each.name], body=frozen(each.body), written=None)
                for each in formula.definitions
            ),
            *(replace(each, body=moving(each.body), written=None) for each in formula.definitions),
        ),
    )


def surrogate_inputs(formula: Formula) -> frozenset[str]:
    """The inputs whose gradient passes through a surrogate."""
    stand_ins = [node.args[1] for each in formula.pruned().definitions for node in each.body.atoms(Surrogate)]
    return frozenset(formula.needed_by(set().union(*map(names_in, stand_ins))) & {each.name for each in formula.inputs})


def under_other_clips(formula: Formula) -> list[Formula]:
    """One for each other convention for the slope of `clip` at its bounds."""

    def swapped(expr: Expr, clip: type) -> Expr:
        if not expr.has(Clip) or isinstance(expr, Element):
            return expr
        return (clip if isinstance(expr, Clip) else expr.func)(
            *(swapped(arg, clip) for arg in expr.args), evaluate=False
        )

    def under(clip: type) -> Formula:
        written = [swapped(as_written(each), clip) for each in formula.definitions]
        pairs = zip(formula.definitions, written, strict=True)
        definitions = tuple(replace(each, body=evaluated(body), written=body) for each, body in pairs)
        return replace(formula, definitions=definitions, claims=(), passages=())

    has_clip = any(each.body.has(Clip) for each in formula.pruned().definitions)
    return [under(clip) for clip in OTHER_CLIPS if has_clip]
