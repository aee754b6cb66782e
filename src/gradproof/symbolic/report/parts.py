"""A definition too long to differentiate on paper is shown in named parts, unless it is the step of a recurrence."""

from dataclasses import replace

from ..formula import Definition, Formula
from ..numerics.hoisting import Rewriter, operations

LONGEST_DEFINITION = 40


def in_parts(formula: Formula) -> Formula:
    divided = _Divider(formula).run()
    if divided.definitions == formula.definitions:
        return formula
    # A definition's parts stand right before it, and join its passage.
    groups: dict[str, tuple[Definition, ...]] = {}
    waiting: list[Definition] = []
    for definition in divided.definitions:
        waiting.append(definition)
        if definition.name in formula.defined:
            groups[definition.name], waiting = tuple(waiting), []
    passages = (
        replace(each, items=groups[each.items[0].name])
        if each.items and isinstance(each.items[0], Definition) and each.items[0].name in groups
        else each
        for each in formula.passages
    )
    return replace(divided, passages=tuple(passages))


class _Divider(Rewriter):
    def rewritten(self, definition: Definition) -> Definition:
        is_long = operations(definition.body) > LONGEST_DEFINITION and not self.formula.recurrence_of(definition.name)
        return definition.with_body(self.in_parts(definition.body)) if is_long else definition
