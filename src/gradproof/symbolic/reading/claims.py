"""A backward pass as claims about the gradient of a forward pass, for one region of sizes."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import sympy
from sympy import Expr, S

from ..formula import Claim, Formula
from ..indices import ordered_indices
from ..nodes import element
from .draft import Draft, finite
from .entries import Array, by_branch, choose, indicator
from .given import Given
from .operators.elementwise import BORDER, POINT
from .program import Program, Unreadable
from .reader import Conventions, Reader, settled
from .sizes import Region, declare


class Bound(NamedTuple):
    """A formula, and for each of its arguments the name of a tensor of the call, or a number."""

    formula: Formula
    arguments: Mapping[str, str | float]


class Claims:
    def __init__(self, draft: Draft, program: Program, truth: Program | Bound, conventions: Conventions) -> None:
        """`truth` may be the program itself. `conventions` say how it takes the slopes at its kinks."""
        self.draft, self._shared = draft, dict[str, Array]()
        self._layer = layer = Reader(program, draft, self._shared)
        arguments = layer.arguments()
        layer.run(program.forward)
        outputs, reader = self._outputs(truth, conventions)
        # Definitions cannot read cotangents. So these are data, and the loss is their product with the outputs.
        pairs = zip(outputs, map(layer.array, program.cotangents), strict=True)
        loss = sympy.Add(*(draft.summed(y.shape, lambda *at, y=y, v=v: y.at(*at) * v.at(*at)) for y, v in pairs))
        self.scale = element(f"d{draft.output('loss', Array((), lambda: loss)).name}")
        self.sites, borders = (dict(reader.sites), reader.borders) if reader else ({}, {})
        can_meet = len({step for step, _ in borders}) > 1 or any(name == POINT for _, name in borders)
        self.borders = [self.never(indicator(gap, "==", 0)) for gap in borders.values() if can_meet]
        """Where kinks may meet, or a branch is one point, no choice of slopes need be right. These find such places."""
        usual = self._outputs(truth, {})[0] if any(name == BORDER for _, name in conventions) else []
        self.unchanged = [self._equal(*pair) for pair in zip(outputs, usual, strict=False)]
        """That the outputs are the same with borders on their other side."""
        layer.run(program.backward)
        self.gradients: dict[str, Claim] = {}
        inputs = {source.name: name for name, source in draft.origins.items() if source.role == "input"}
        for value, gradient in program.gradients.items():
            shape = arguments[name := program.sources[value].name].shape
            indices, at = draft.subscripts(shape)
            claimed = S.Zero if gradient is None else finite(layer.array(gradient).at(*at))
            true = element(f"d{inputs[name]}", tuple(draft.apart(at, shape)))
            self.gradients[name] = self._claim(indices, true, self.scale * claimed)
        forward, backward = draft.subscripts_of[True], draft.subscripts_of[False]
        accepted = {*forward, *((subscript, True) for subscript, _ in forward)}
        self.on_axes = [self.never(_is_off(*backward[key])) for key in backward if key not in accepted]
        """That the subscripts which only the backward pass has do not make it raise."""
        for test in draft.region.tests:
            draft.builder.assume(test)
        declare(draft.builder, draft.region.free)
        self.formula = replace(draft.builder.formula(), contains=draft.is_partial(loss))

    def never(self, truth: Expr) -> Claim:
        return self._claim(ordered_indices(truth), truth, S.Zero)

    def _claim(self, indices: Sequence[Expr], left: Expr, right: Expr) -> Claim:
        return self.draft.builder.claim(*self.draft.lettered(indices, sympy.Tuple(left, right))[1])

    def _equal(self, a: Array, b: Array) -> Claim:
        indices, at = self.draft.subscripts(a.shape)
        return self._claim(indices, a.at(*at), b.at(*at))

    def _outputs(self, truth: Program | Bound, conventions: Conventions) -> tuple[list[Array], Reader | None]:
        shapes = [self._layer.shape(value) for value in self._layer.program.outputs]
        if isinstance(truth, Bound):
            sources = {
                name: self._shared[each] if isinstance(each, str) else each for name, each in truth.arguments.items()
            }
            given = Given(truth.formula, self.draft, sources)
            return [given.output(*each) for each in zip(truth.formula.outputs, shapes, strict=True)], None
        reader = Reader(truth, self.draft, self._shared, conventions, self._layer.reads_positions)
        reader.run(truth.forward)
        outputs = [reader.array(value) for value in truth.outputs]
        if [y.shape for y in outputs] != shapes:
            raise Unreadable("the outputs of the reference have other shapes")
        return outputs, reader


def claims_of(program: Program, truth: Program | Bound, region: Region, conventions: Conventions) -> Claims:
    programs = [program, *([truth] if isinstance(truth, Program) else [])]
    return settled(region, programs, lambda draft: Claims(draft, program, truth, conventions), for_proof=True)


def _is_off(subscript: Expr, size: Expr) -> Expr:
    return by_branch(lambda at: choose(indicator(at, "<", 0), 1, indicator(at, ">=", size)), [subscript])
