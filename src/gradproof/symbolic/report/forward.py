"""The parts of a report that come from the file: its definitions and its claims, with its comments as prose."""

from collections.abc import Iterator, Sequence

import sympy
from sympy import Expr

from ...document.model import Badge, Block, Bullets, Code, Equation, Inline, Line, Paragraph, Text, Tone, say
from ..formula import Argument, Claim, Constant, Definition, Formula, Let, Passage, as_written
from ..nodes import BATCH, Compare, Index, Stop, Surrogate, compare
from ..prove import Proof
from ..recurrence import Recurrence
from .typesetter import Typesetter

TONES: dict[str, Tone] = {"refuted": "bad", "undecided": "unsure", "proved": "good"}
"""Worst first."""
_KINDS = {
    "input": "Input{s}: ",
    "data": "Data, without a gradient: ",
    "index": "Integer data: ",
    "noise": "Noise, drawn uniformly from [0, 1): ",
}


def divided(formula: Formula) -> tuple[list[Passage], list[Passage], list[Passage]]:
    """The opening comments, the definitions and the claims. A comment that stands alone goes with what follows."""
    opening: list[Passage] = []
    definitions: list[Passage] = []
    claims: list[Passage] = []
    waiting, last = opening, definitions
    for passage in formula.passages:
        if passage.items:
            last = claims if isinstance(passage.items[0], Claim | Let) else definitions
            last += [] if waiting is opening else waiting
            last.append(passage)
            waiting = []
        else:
            waiting.append(passage)
    last += waiting
    first = definitions[0]
    if not opening and first is formula.passages[0] and first.prose:
        opening, definitions[0] = [Passage(first.prose, ())], Passage("", first.items)
    return opening, definitions, claims


def summary(formula: Formula) -> str:
    """The first line of the opening comment."""
    return next((passage.prose.partition("\n")[0] for passage in divided(formula)[0]), "")


def prose(passage: Passage) -> Iterator[Block]:
    """An empty comment line ends a paragraph."""
    return (Paragraph([" ".join(text.split())]) for text in passage.prose.split("\n\n") if text.strip())


def definitions(formula: Formula, passages: Sequence[Passage], math: Typesetter) -> Iterator[Block]:
    declared: list[Text] = []
    axes = list(_axes(formula, math))
    for passage in passages:
        first = passage.items[0] if passage.items else None
        if declared and (passage.prose or isinstance(first, Definition)):
            yield Bullets(declared)
            if axes:
                yield Paragraph(axes)
            declared, axes = [], []
        yield from prose(passage)
        if isinstance(first, Definition):
            for definition in (item for item in passage.items if isinstance(item, Definition)):
                yield from _definition(definition, math)
        elif first is not None:
            declared.append(_declaration(passage, math))
    declared.append(_labelled("Output{s}: ", [math.declared(formula.defined[name]) for name in formula.outputs]))
    declared += [say("The sizes must satisfy {}", math(test)) for test in formula.requirements]
    yield Bullets(declared)
    yield from (order(each, math) for each in formula.recurrences)
    if notes := [*axes, *_special_forms(formula)]:
        yield Paragraph(notes)


def order(recurrence: Recurrence, math: Typesetter) -> Paragraph:
    step = recurrence.step_of(recurrence.definitions[0])
    first, last = [math(sympy.S.Zero), math(step.size - 1)][:: recurrence.direction]
    names = [math.name(each.name) for each in recurrence.definitions]
    way = "up" if recurrence.direction > 0 else "down"
    return Paragraph(
        say(f"The recurrence for {{}} runs from {{}} {way} to {{}}.", names, math.equality(math(step), first), last)
    )


def _labelled(label: str, items: Sequence[Inline]) -> Text:
    return say(label.format(s="s" * (len(items) > 1)) + "{}", list(items))


def _declaration(passage: Passage, math: Typesetter) -> Text:
    if arguments := [item for item in passage.items if isinstance(item, Argument)]:
        return _labelled(_KINDS[arguments[0].kind], [math.declared(each) for each in arguments])
    if constants := [item for item in passage.items if isinstance(item, Constant)]:
        return _labelled(
            "Constant{s}: ", [math.equality(math(each.symbol), math.number(each.default)) for each in constants]
        )
    return _labelled("Assumed: ", [math(item) for item in passage.items if isinstance(item, Compare)])


def _definition(definition: Definition, math: Typesetter) -> Iterator[Block]:
    body = as_written(definition)
    yield Equation(math(definition.head), [Line(math.written(body))])
    yield from _ranges(definition.indices, body, math)


def _ranges(indices: Sequence[Index], body: Expr, math: Typesetter) -> Iterator[Block]:
    if unclear := [index for index in indices if not math.words.is_evident(index, body)]:
        yield Paragraph(say("for {}.", [math(compare(index, "<", index.size)) for index in unclear]))


def _axes(formula: Formula, math: Typesetter) -> Iterator[Inline]:
    arrays = formula.arrays.values()
    if any(BATCH in array.sizes for array in arrays):
        names = math(Index(BATCH.name, BATCH)), math(BATCH), Code("...")
        yield from say("The index {} runs over all {} entries of the axes that {} stands for. ", *names)
    if any(count > 1 for array in arrays for count in array.axes):
        yield "Sizes in brackets share one axis of the array. "


def _special_forms(formula: Formula) -> Iterator[Inline]:
    if any(each.body.has(Surrogate) for each in formula.definitions):
        yield "A surrogate has the value of its first argument and the gradient of its second. "
    if any(each.body.has(Stop) for each in formula.definitions):
        yield "A stop has the value of its argument and no gradient. "


def claims(passages: Sequence[Passage], proofs: Sequence[Proof], math: Typesetter) -> Iterator[Block]:
    verdicts = enumerate(proofs, 1)
    for passage in passages:
        yield from prose(passage)
        for let in (item for item in passage.items if isinstance(item, Let)):
            yield Paragraph(["Let"])
            yield from _definition(let, math)
        for claim in (item for item in passage.items if isinstance(item, Claim)):
            number, proof = next(verdicts)
            left, *others = map(math.written, claim.sides)
            yield Paragraph([f"Claim {number}: ", Badge(proof.status, TONES[proof.status]), *assuming(proof.assumes)])
            yield Equation(left, [Line(side, f"step {n}" * bool(claim.steps)) for n, side in enumerate(others, 1)])
            yield from _ranges(claim.indices, sympy.Tuple(*claim.sides), math)
            yield from _objections(proof)


def assuming(conditions: Sequence[str]) -> Text:
    return say(", assuming {}", [Code(each) for each in conditions]) if conditions else []


def _objections(proof: Proof) -> Iterator[Block]:
    if proof.step:
        # The steps are numbered above, so the equation that follows the colon need not be repeated.
        yield Paragraph([f"{proof.step.partition(': ')[0].capitalize()}."])
    if proof.exception:
        yield Paragraph([f"It {proof.exception}."])
    if found := proof.counterexample:
        point = say("Counterexample: {}. ", Code(found.point)) if found.point else []
        yield Paragraph([*point, f"The left side is {found.left} and the right side is {found.right}."])
    if proof.difference:
        yield Paragraph(["Left minus right is ", Code(proof.difference), "."])
    if proof.reason:
        yield Paragraph([f"Why: {proof.reason}."])
