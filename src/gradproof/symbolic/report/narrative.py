"""A derivation as a document."""

from collections import Counter
from collections.abc import Iterator, Sequence

from sympy import Expr

from ...document.model import (
    Badge,
    Block,
    Document,
    Equation,
    Figure,
    Heading,
    Inline,
    Line,
    Paragraph,
    Text,
    listed,
)
from ..closed import closed_gradient
from ..formula import Formula
from ..nodes import Delta, Expect, Index
from ..prove import Proof
from ..reverse import Gradient
from . import forward
from .backward import link, steps_by_source
from .estimators import estimators, is_random, moments
from .jacobians import forks, route
from .plots import graphs
from .typesetter import Typesetter
from .working import Desk, Working


def report(formula: Formula, gradient: Gradient, proofs: Sequence[Proof]) -> Document:
    writer = _Writer(formula, gradient)
    opening, definitions, claims = forward.divided(formula)
    sections = {
        "Definitions": forward.definitions(formula, definitions, writer.math),
        "Chain rule": writer.backward(),
        "Jacobian": writer.jacobians(),
        "True and declared derivatives": writer.estimators(),
        "Mean and variance": writer.moments(),
        "Plots": writer.plots(),
        "Closed form": writer.closed_forms(),
        "Claims": _claims(forward.claims(claims, proofs, writer.math), proofs),
    }
    blocks = [block for passage in opening for block in forward.prose(passage)]
    for title, section in sections.items():
        if content := list(section):
            blocks += [Heading(2, [title]), *content]
    return Document(formula.name, blocks)


def tally(proofs: Sequence[Proof]) -> list[Badge]:
    counts = Counter(proof.status for proof in proofs)
    return [Badge(f"{counts[status]} {status}", tone) for status, tone in forward.TONES.items() if status in counts]


def _claims(blocks: Iterator[Block], proofs: Sequence[Proof]) -> Iterator[Block]:
    if proofs:
        yield Paragraph(["A claim is proved when algebra shows it for all sizes, values and indices."])
        yield from blocks
        yield Paragraph(["In all: ", *listed(tally(proofs)), "."])


class _Writer:
    def __init__(self, formula: Formula, gradient: Gradient) -> None:
        self.formula, self.gradient = formula, gradient
        self.math = Typesetter(formula, gradient)
        self.desk = Desk(formula, self.math.arranged)
        self.steps = steps_by_source(gradient, {each.name for each in formula.inputs})

    def names(self, names: Sequence[str]) -> list[Inline]:
        return list(listed([self.math.name(name) for name in names]))

    def working(self, working: Working) -> Iterator[Block]:
        lines = [Line(self.math.written(line), note if working.lines[1:] else "") for line, note in working.lines]
        yield Equation(self.math.written(working.left), lines)
        yield from self.identities("The last step", working.identities)

    def identities(self, subject: str, identities: Sequence[tuple[Expr, Expr]]) -> Iterator[Block]:
        if identities:
            facts = [self.math.equality(self.math(left), self.math(right)) for left, right in identities]
            yield Paragraph([f"{subject} uses ", *listed(facts), ", which follows from the definitions."])

    def backward(self) -> Iterator[Block]:
        links = [link(self.desk, self.gradient, steps) for steps in self.steps.values()]
        workings = [working for each in links for working in (*each.locals, each.chain)]
        yield Paragraph(self.conventions([line for working in workings for line, _ in working.lines]))
        for each in links:
            name, many = self.math.name(each.name), len(each.readers) > 1
            yield Heading(3, ["The gradient for ", name])
            local = f", with the local derivative{'s' * many}"
            yield Paragraph(["It comes back through ", *self.names(each.readers), local])
            for derivative in each.locals:
                yield from self.working(derivative)
            own = ["the gradient that is given for ", name, " plus "] if each.name in self.formula.outputs else []
            yield Paragraph(
                ["So it is ", *own, "one sum for each route:" if many else "a sum over one route:"]
                if own or many
                else ["so that"]
            )
            yield from self.working(each.chain)
        for argument in self.formula.inputs:
            if argument.name not in self.steps:
                yield Heading(3, ["The gradient for ", self.math.name(argument.name)])
                yield Paragraph(["No route with a slope leads from it to an output, so its gradient is zero."])

    def conventions(self, lines: Sequence[Expr]) -> Text:
        given = [self.math.name(self.gradient.names[name]) for name in self.formula.outputs]
        text: list[Inline] = [
            "A scalar loss depends on the output, and its gradient "
            if not given[1:]
            else "A scalar loss depends on the outputs, and its gradients ",
            *listed(given),
            f" {'are' if given[1:] else 'is'} given. The others follow from the last definition back to the first.",
            " A local derivative differentiates one definition, with all other names held fixed.",
        ]
        if any(line.has(Delta) for line in lines):
            delta = Delta(Index("i", 2), Index("j", 2))
            text += [" The Kronecker delta ", self.math(delta), " is 1 where its indices agree and 0 elsewhere, so it"]
            text += [" picks one term out of a sum."]
        return text

    def jacobians(self) -> Iterator[Block]:
        for fork in forks(self.formula, self.steps):
            if (found := route(self.desk, self.gradient, fork)) is None:
                continue
            source, join = self.math.name(fork.source.name), self.math.name(fork.between[-1].name)
            between = self.names([each.name for each in fork.between[:-1]])
            yield Paragraph(
                [
                    *("The routes from ", source, " through ", *between, " meet again in ", join),
                    *(". So the same gradient also follows from the Jacobian of ", join, " in ", source),
                    ", built up from total derivatives, in which no other definition is held fixed.",
                ]
            )
            for subject, working in found.derivatives:
                title = "The Jacobian of " if working is found.derivatives[-1][1] else "The derivative of "
                yield Heading(3, [title, self.math.bare(subject)])
                yield from self.working(working)
            yield Heading(3, ["The gradient for ", source, " from the Jacobian"])
            yield from self.working(found.chain)

    def estimators(self) -> Iterator[Block]:
        for each in estimators(self.formula, self.gradient, set(self.steps)):
            result, source = (self.math.name(entry.name) for entry in each.derivative.args)
            yield Paragraph(["Wherever it exists, the true derivative of ", result, " in ", source, " is"])
            yield Equation(self.math(each.derivative), [Line(self.math(each.true), "true")])
            yield Paragraph(["The surrogate declares another, and the backward pass uses that:"])
            yield Equation(self.math(each.derivative), [Line(self.math(each.declared), "declared")])

    def moments(self) -> Iterator[Block]:
        for name in filter(lambda name: is_random(self.formula, name), self.formula.outputs):
            found = moments(self.formula, self.formula.defined[name])
            if found.mean is None:
                yield Paragraph(["No closed form was found for the mean of ", self.math.name(name), "."])
                continue
            yield Paragraph(["Over the noise, the mean of ", self.math.name(name), " is"])
            yield Equation(self.math(Expect(found.of)), [Line(self.math(found.mean))])
            if found.variance is not None:
                yield Paragraph(["and its variance is"])
                yield Equation(
                    self.math(Expect(found.of**2) - Expect(found.of) ** 2), [Line(self.math(found.variance))]
                )

    def plots(self) -> Iterator[Block]:
        for number, graph in enumerate(graphs(self.formula), 1):
            caption: list[Inline] = ["An entry of ", self.math.name(graph.name), " against that of "]
            caption += [self.math.name(graph.variable)]
            fixed = [
                self.math.equality(self.math.name(name), self.math.number(value)) for name, value in graph.fixed.items()
            ]
            caption += [", at ", *listed(fixed)] if fixed else []
            caption += [". A dot marks the value at a jump." if graph.has_kinks else "."]
            yield Figure(f"plots/{self.formula.name}{f'-{number}' * (number > 1)}.svg", graph.plot, caption)

    def closed_forms(self) -> Iterator[Block]:
        forms = {each.name: closed_gradient(self.formula, each.name) for each in self.formula.inputs}
        for form in forms.values():
            yield Equation(self.math(form.definition.head), [Line(self.math(form.definition.body))])
        proved = [form for form in forms.values() if form.proved]
        if proved:
            subject = "Each is " if len(proved) > 1 else "It is "
            if len(proved) < len(forms):
                subject = "The others are "
            assumes = list(dict.fromkeys(condition for form in proved for condition in form.assumes))
            equal = " equal to the result of the chain rule, for all sizes and values"
            yield from self.unproved([name for name, form in forms.items() if not form.proved])
            yield Paragraph([subject, Badge("proved", "good"), equal, *forward.assuming(assumes), "."])
        else:
            yield from self.unproved(list(forms))

    def unproved(self, names: Sequence[str]) -> Iterator[Block]:
        if names:
            yield Paragraph(
                ["No closed form was proved for ", *self.names(names), ", so the chain rule's result is shown."]
            )
