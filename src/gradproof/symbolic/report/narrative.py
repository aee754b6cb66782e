"""A derivation as a document."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from sympy import Expr, S

from ...document.model import (
    Badge,
    Block,
    Document,
    Equation,
    Figure,
    Heading,
    Inline,
    Line,
    Math,
    Paragraph,
    say,
)
from ..closed import closed_gradient, supporting_forms
from ..formula import Definition, Formula
from ..functions import RULES
from ..indices import symbol_names, unshadowed
from ..nodes import Delta, Expect, Index, Where, compare
from ..prove import Proof
from ..reducers import REDUCERS
from ..reverse import Gradient, reverse
from . import forward
from .backward import link, steps_by_source, whole_gradient
from .estimators import estimators, is_random, moments, variance
from .jacobians import forks, route
from .parts import in_parts
from .plots import graphs
from .typesetter import Typesetter
from .working import Desk, Working


def report(formula: Formula, proofs: Sequence[Proof]) -> Document:
    writer = _Writer(formula := in_parts(formula), reverse(formula))
    opening, definitions, claims = forward.divided(formula)
    sections = {
        "Closed form": writer.closed_forms(),
        "Claims": _claims(forward.claims(claims, proofs, writer.math), proofs),
        "Definitions": forward.definitions(formula, definitions, writer.math),
        "Chain rule": writer.backward(),
        "Jacobian": writer.jacobians(),
        "True and declared derivatives": writer.estimators(),
        "Mean and variance": writer.moments(),
        "Plots": writer.plots(),
    }
    blocks = [block for passage in opening for block in forward.prose(passage)]
    for title, section in sections.items():
        if content := list(section):
            blocks += [Heading(2, [title]), *content]
    return Document(formula.name, blocks)


def tally(proofs: Sequence[Proof]) -> list[Badge]:
    """How many claims have each status, the worst first."""
    counts = Counter[str](proof.status for proof in proofs)
    return [Badge(f"{counts[status]} {status}", tone) for status, tone in forward.TONES.items() if status in counts]


def _claims(blocks: Iterator[Block], proofs: Sequence[Proof]) -> Iterator[Block]:
    if proofs:
        meaning = "A claim is proved when algebra shows it for all sizes, values and indices."
        yield Paragraph(say(f"In all: {{}}. {meaning}", tally(proofs)))
        yield from blocks


def _has_kinks(expr: Expr) -> bool:
    bends = any(not RULES[type(each)].is_flat and RULES[type(each)].kinks(*each.args) for each in expr.atoms(*RULES))
    return bends or any(REDUCERS[type(each)].side for each in expr.atoms(*REDUCERS))


class _Writer:
    def __init__(self, formula: Formula, gradient: Gradient) -> None:
        self.formula, self.gradient = formula, gradient
        self.math = Typesetter(formula, gradient)
        self.desk = Desk(formula, self.math.arranged)
        self.steps = steps_by_source(gradient, {each.name for each in formula.inputs})

    def names(self, names: Iterable[str]) -> list[Math]:
        return list(map(self.math.name, names))

    def equation(self, left: Expr, right: Expr) -> Equation:
        return Equation(self.math(left), [Line(self.math(right))])

    def defined(self, definition: Definition) -> Equation:
        """The engine may bind an index under the name of an array, which on paper would be one letter for both."""
        taken = self.formula.names | symbol_names(*definition.indices)
        return self.equation(definition.head, unshadowed(definition.body, taken))

    def working(self, working: Working) -> Iterator[Block]:
        math = self.math
        lines = [Line(math.written(line), note if working.lines[1:] else "") for line, note in working.lines]
        yield Equation(math.written(working.left), lines)
        if facts := [math.equality(math(left), math(right)) for left, right in working.identities]:
            yield Paragraph(say("The last step holds because the definitions give {}.", facts))

    def backward(self) -> Iterator[Block]:
        links = [link(self.desk, self.gradient, steps) for steps in self.steps.values()]
        yield Paragraph(list(self.conventions([line for each in links for line in each.lines])))
        for each in links:
            name, many = self.math.name(each.name), len(each.readers) > 1
            yield Heading(3, say("The gradient for {}", name))
            derivatives = "local derivatives" if many else "local derivative"
            yield Paragraph(say("It comes back through {}, with the {}", self.names(each.readers), derivatives))
            for derivative in each.locals:
                yield from self.working(derivative)
            if each.name in self.formula.outputs:
                yield Paragraph(say("As {} is also an output, each route adds to the gradient that is given:", name))
            else:
                yield Paragraph(["Each route adds a term:" if many else "so that"])
            yield from self.working(each.chain)
            recurrence = self.formula.recurrence_of(each.name)
            if recurrence and each.name == [name for name in self.steps if name in recurrence.axes][-1]:
                yield from self.backward_order(each.name)
        for name in self.names(each.name for each in self.formula.inputs if each.name not in self.steps):
            yield Heading(3, say("The gradient for {}", name))
            yield Paragraph(say("No route with a slope leads from {} to an output, so its gradient is zero.", name))

    def backward_order(self, name: str) -> Iterator[Block]:
        if recurrence := self.gradient.formula.recurrence_of(whole_gradient(self.gradient, name)):
            yield forward.order(recurrence, self.math)

    def conventions(self, lines: Sequence[Expr]) -> Iterator[Inline]:
        """Only those that the lines use."""
        given = self.names(self.gradient.names[name] for name in self.formula.outputs)
        yield from say("Given {} for a scalar loss, the other gradients follow in reverse order. ", given)
        yield "A local derivative is that of one definition, with every other name held fixed."
        i, j = Index("i", 2), Index("j", 2)
        if any(line.has(Delta) for line in lines):
            meaning = " The Kronecker symbol {} is 1 if its indices agree and otherwise 0: it picks one term of a sum."
            yield from say(meaning, self.math(Delta(i, j)))
        if any(S.Zero in where.args for line in lines for where in line.atoms(Where)):
            meaning = " A factor like {} keeps its term where the test holds, and makes it exactly 0 elsewhere."
            yield from say(meaning, self.math(Where(compare(i, "<", j), 1, 0)))
        if any(_has_kinks(each.body) for each in self.formula.definitions):
            yield " At a kink the slope is the one that PyTorch takes."

    def jacobians(self) -> Iterator[Block]:
        for fork in forks(self.formula, self.steps):
            if (found := route(self.desk, self.gradient, fork)) is None:
                continue
            source, *between, join = self.names([fork.source.name, *(each.name for each in fork.between)])
            opening = (
                "The routes from {} through {} meet again in {}, so the same gradient follows from one Jacobian."
                " It is built from total derivatives, in which every name that depends on {} moves with it."
            )
            yield Paragraph(say(opening, source, between, join, source))
            for subject, working in found.derivatives:
                kind = "Jacobian" if working is found.derivatives[-1][1] else "derivative"
                yield Heading(3, say("The {} of {}", kind, self.math.bare(subject)))
                yield from self.working(working)
            yield Heading(3, say("The gradient for {} from the Jacobian", source))
            yield from self.working(found.chain)

    def estimators(self) -> Iterator[Block]:
        for each in estimators(self.formula, self.gradient, set(self.steps)):
            names = self.names(entry.name for entry in each.derivative.args)
            yield Paragraph(say("Wherever it exists, the true derivative of {} in {} is", *names))
            yield self.equation(each.derivative, each.true)
            yield Paragraph(["In its place, the backward pass uses the one that the formula declares:"])
            yield self.equation(each.derivative, each.declared)

    def moments(self) -> Iterator[Block]:
        for name in filter(lambda name: is_random(self.formula, name), self.formula.outputs):
            found = moments(self.formula, self.formula.defined[name])
            if found.mean is None:
                yield Paragraph(say("No closed form was found for the mean of {}.", self.math.name(name)))
                continue
            yield Paragraph(say("Over the noise, the mean of {} is", self.math.name(name)))
            yield self.equation(Expect(found.of), found.mean)
            if found.variance is not None:
                yield Paragraph(["and its variance is"])
                yield self.equation(variance(found.of), found.variance)

    def plots(self) -> Iterator[Block]:
        math = self.math
        for number, graph in enumerate(graphs(self.formula), 1):
            caption = say("One entry of {} as a function of {}", *self.names([graph.name, graph.variable]))
            if fixed := [math.equality(math.name(name), math.number(value)) for name, value in graph.fixed.items()]:
                caption += say(", at {}", fixed)
            caption += [". A dot marks the value at a jump." if graph.has_kinks else "."]
            suffix = f"-{number}" if number > 1 else ""
            yield Figure(f"plots/{self.formula.name}{suffix}.svg", graph.plot, caption)

    def supporting(self, definitions: Sequence[Definition]) -> Iterator[Block]:
        """The other gradients that closed forms are written in. That of a recurrence cannot be written out."""
        if definitions:
            yield Paragraph(["where"])
        yield from map(self.defined, definitions)
        for whole in (each.name for each in definitions if each.name in self.math.words.totals):
            of = self.math.words.totals[whole]
            meaning = "{} is the whole gradient for the output {}, and {} is the part of it that is given."
            yield Paragraph(say(meaning, *self.names([whole, of, self.gradient.names[of]])))
        for recurrence in self.gradient.formula.recurrences:
            if shown := tuple(each for each in definitions if each.name in recurrence.axes):
                yield forward.order(replace(recurrence, definitions=shown), self.math)

    def closed_forms(self) -> Iterator[Block]:
        forms = {each.name: closed_gradient(self.formula, each.name) for each in self.formula.inputs}
        for form in forms.values():
            yield self.defined(form.definition)
        others = supporting_forms(self.formula, forms.values())
        yield from self.supporting([form.definition for form in others])
        if unproved := self.names(name for name, form in forms.items() if not form.proved):
            yield Paragraph(say("No closed form was proved for {}, so the chain rule's result is shown.", unproved))
        if proved := [form for form in forms.values() if form.proved]:
            subject = "The rest is" if unproved else "Each input's gradient is" if proved[1:] else "This is"
            verdict = "{} {} equal to the result of the chain rule, for all sizes and values"
            conditions = list(dict.fromkeys(condition for form in (*proved, *others) for condition in form.assumes))
            yield Paragraph([*say(verdict, subject, Badge("proved", "good")), *forward.assuming(conditions), "."])
