"""Reverse mode on paper: each gradient from those of the definitions that read its array."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from sympy import Add, Expr, S

from ..indices import symbol_names, unshadowed
from ..nodes import Element, Sum, element
from ..reverse import Gradient, Step
from ..slopes import paths
from .arrange import Partial, plus, times
from .working import Desk, Working, primed


@dataclass(frozen=True)
class Link:
    """How the gradient for one array arises."""

    name: str
    readers: tuple[str, ...]
    locals: tuple[Working, ...]
    """The derivative of each reader in the array."""
    chain: Working

    @property
    def lines(self) -> list[Expr]:
        return [line for working in (*self.locals, self.chain) for line, _ in working.lines]


def steps_by_source(gradient: Gradient, inputs: set[str]) -> dict[str, list[Step]]:
    """The steps on a route from an input to an output, in the order in which gradients become complete."""
    moving = set(inputs)
    while more := {step.result.name for step in gradient.steps if step.source.name in moving} - moving:
        moving |= more
    found = defaultdict(list)
    for step in gradient.steps:
        if step.source.name in moving:
            found[step.source.name].append(step)
    names = [name for name in gradient.names if name in found]
    return {
        name: found[name]
        for name in [*reversed([n for n in names if n not in inputs]), *filter(inputs.__contains__, names)]
    }


def local_derivative(desk: Desk, name: str, source: Element) -> Working:
    """The derivative of the definition `name` in one entry that it reads."""
    reader = primed(desk.formula.defined[name], source)
    scope = symbol_names(*source.subscripts, *reader.indices)
    found = paths(reader.body, [source.name], scope | desk.formula.names)
    found.sort(key=lambda path: path.slope.could_extract_minus_sign())
    working = Working(Partial(reader.head, source))
    if any(path.bound for path in found):
        working.add(desk.terms(unshadowed(Sum(path.term(source), *path.bound), scope) for path in found))
    return desk.finish(working, [(path.bound, path.term(source)) for path in found])


def chain_rule(
    desk: Desk, gradient: Element, routes: list[tuple[str, Working]], given: Expr = S.Zero, results: Sequence[Expr] = ()
) -> Working:
    """`gradient`, from each reader's gradient, by name, and its derivative. `given` is a cotangent to add.

    `results` are what the routes come to, where contracting the deltas here would not show it.
    """
    cotangents = [element(name, derivative.left.args[0].subscripts) for name, derivative in routes]

    def line(factors: list[Expr]) -> Expr:
        pairs = [(cotangent, factor) for cotangent, factor in zip(cotangents, factors, strict=True) if factor != 0]
        return plus([given, *(Sum(times(pair), *pair[0].subscripts) for pair in pairs)])

    working = Working(gradient)
    working.add(line([derivative.left for _, derivative in routes]), "chain rule")
    has_sums = any(cotangent.subscripts for cotangent in cotangents)
    if has_sums:
        working.add(line([derivative.lines[-1][0] for _, derivative in routes]), "substitute")
    if results:
        terms = [given, *(term for result in results for term in Add.make_args(result))]
        return desk.finish(working, [((), term) for term in terms], "contract deltas")
    sums = [
        (cotangent.subscripts, cotangent * term)
        for cotangent, (_, derivative) in zip(cotangents, routes, strict=True)
        for term in derivative.terms
    ]
    return desk.finish(working, [((), given), *sums], "rearrange" if has_sums else "substitute")


def link(desk: Desk, gradient: Gradient, steps: list[Step]) -> Link:
    source = steps[0].source
    derivatives = tuple(local_derivative(desk, step.result.name, source) for step in steps)
    routes = [(step.cotangent.name, derivative) for step, derivative in zip(steps, derivatives, strict=True)]
    own = element(gradient.names[source.name], source.subscripts)
    whole = element(whole_gradient(gradient, source.name), source.subscripts)
    given = own if source.name in desk.formula.outputs else S.Zero
    results = [step.contribution for step in steps] if desk.formula.recurrence_of(source.name) else []
    chain = chain_rule(desk, whole, routes, given, results)
    return Link(source.name, tuple(step.result.name for step in steps), derivatives, chain)


def whole_gradient(gradient: Gradient, name: str) -> str:
    """The name of an array's gradient, which for an output that is also read is not that of its cotangent."""
    return next((step.cotangent.name for step in gradient.steps if step.result.name == name), gradient.names[name])
