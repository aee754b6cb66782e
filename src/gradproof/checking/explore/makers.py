"""From a draw to tensors, after an example or after a formula."""

import functools
import math
import random
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
from torch import Tensor

from gradproof.checking.explore.draw import BATCH, Draw
from gradproof.checking.explore.ranks import reranked
from gradproof.checking.explore.roles import sources_for
from gradproof.checking.explore.sizes import (
    FEW_OPTIONS,
    MAX_ELEMENTS,
    Axes,
    Dimensions,
    Length,
    Shapes,
    allowed_sizes,
    shapes_at,
    small_sizes,
)
from gradproof.checking.explore.sources import Floats, Labels, Limits, Noise, Outside, Shape, Source
from gradproof.checking.explore.values import REGIONS, Array
from gradproof.checking.layers.pytorch.preparing.prepare import LayerCall
from gradproof.checking.layers.pytorch.values.names import argument_names
from gradproof.checking.numerics.tensors import CPU, Tensors, is_inexact
from gradproof.errors import UsageError

if TYPE_CHECKING:
    from gradproof.symbolic.derivation import Derivation
    from gradproof.symbolic.fitting import SizeTests

RESEEDS, REPAIRS = 3, 24
"""Values that break an `assume` are drawn again this often, and then from random regions this often."""
SENTINEL_SHARE = 0.25


class Maker:
    """Makes one tensor for each source."""

    def __init__(self, sources: Sequence[Source], axes: Axes, shapes: Callable[[Draw], Sequence[Shape]]) -> None:
        self.sources, self.axes, self.shapes = list(sources), axes, shapes
        self.ordinary = Draw(small_sizes(axes), {source.name: source.kinds[0] for source in sources})
        self.rules: Rules | None = None
        self.size_tests: SizeTests | None = None
        """A formula's, if the sizes have its names."""
        self.lengths: Sequence[Dimensions] = ()
        """Of each tensor whose number of axes may change, the axes in the example."""
        # Listed sizes are tried whatever they cost, and so is the first of a range.
        certain = {name: options[-1 if len(options) <= FEW_OPTIONS else 0] for name, options in axes.items()}
        self._shapes_within_limit(Draw(certain))

    def largest(self, draw: Draw) -> int:
        """The number of entries in the largest tensor."""
        return max(map(math.prod, self.shapes(draw)), default=0)

    def taken(self, draw: Draw, axes: Axes) -> Draw:
        """The draw, with sizes that the formula takes if some are near. Only these axes change."""
        return draw if self.size_tests is None else draw.with_sizes(self.size_tests.fitted(_counts(draw), axes))

    def _shapes_within_limit(self, draw: Draw) -> Sequence[Shape]:
        shapes = self.shapes(draw)
        for source, shape in zip(self.sources, shapes, strict=True):
            if math.prod(shape) > MAX_ELEMENTS and shape != source.like.shape:
                raise UsageError(f"{source.name}{list(shape)} would be over the limit of {MAX_ELEMENTS} entries")
        return shapes

    def make(self, draw: Draw) -> Tensors:
        if draw.rank:
            return reranked(draw.rank, self.lengths, lambda step: self.make(draw.as_given().reseeded(step << 16)))
        if self.size_tests is not None and self.size_tests.failing(_counts(draw)):
            raise Outside("the formula does not take these sizes")
        shapes = self._shapes_within_limit(draw)
        if self.rules is None:
            return [source.make(draw, shapes[k], _beside(shapes, k)) for k, source in enumerate(self.sources)]
        is_ordinary = draw.kinds == self.ordinary.kinds
        for attempt in range(RESEEDS + REPAIRS * is_ordinary):
            trial = replace(draw, seed=draw.seed + (attempt << 32))
            if attempt >= RESEEDS:  # Such as a > b, which holds if a is positive and b negative.
                choose = random.Random(trial.seed).choice
                trial = replace(trial, regions={source.name: choose(list(REGIONS)) for source in self.sources})
            tensors = self.rules.make(self.sources, trial, shapes, strict=attempt > 0)
            if self.rules.admits(tensors):
                return tensors
        raise Outside(f"no values were found that meet the assumptions of {self.rules.formula.name}")


def _counts(draw: Draw) -> dict[str, int]:
    """A formula's `...` counts all batch axes, and a draw's only the last."""
    return {name: size for name, size in draw.sizes.items() if name != BATCH}


def _beside(shapes: Sequence[Shape], position: int) -> Limits:
    others = {length for k, shape in enumerate(shapes) if k != position for length in shape}
    return Limits(sorted(others or shapes[position]))


class Rules:
    """What a formula asks of the tensors. `names` gives the formula's name for the position of each that it takes."""

    def __init__(self, formula: "Derivation", names: Mapping[int, str]) -> None:
        self.formula, self.names = formula, names
        self._domain = functools.cache(lambda name, scalars: formula.domain(name, dict(scalars)))

    def make(self, sources: Sequence[Source], draw: Draw, shapes: Sequence[Shape], strict: bool) -> Tensors:
        made: dict[int, Tensor] = {}
        scalars: list[tuple[str, float]] = []
        # Scalars go first, since the bounds and kinks of the others may depend on them.
        for k in sorted(range(len(sources)), key=lambda k: bool(shapes[k])):
            limits, has_domain = _beside(shapes, k), k in self.names and isinstance(sources[k], Floats)
            if has_domain:
                # Only some kinds use kinks, and placing those that depend on a scalar takes algebra.
                needs_scalars = strict or "kinks" in draw.kinds[sources[k].name]
                domain = self._domain(self.names[k], tuple(scalars) if needs_scalars else ())
                limits = Limits(limits.lengths, (domain.low, domain.high), domain.kinks, strict)
            made[k] = sources[k].make(draw, shapes[k], limits)
            if has_domain and not shapes[k] and made[k].isfinite():
                scalars.append((self.names[k], made[k].item()))
        return [made[k] for k in range(len(sources))]

    def admits(self, tensors: Tensors) -> bool:
        if not self.formula.formula.assumptions or len(self.names) < len(self.formula.arguments):
            return True
        arrays = {name: tensors[k].to(CPU) for k, name in self.names.items()}
        ordered = [arrays[argument.name] for argument in self.formula.arguments]
        with np.errstate(all="ignore"):
            return self.formula.admits(*((x.double() if is_inexact(x) else x).numpy() for x in ordered))


def after_formula(
    formula: "Derivation",
    like: Tensor,
    sizes: Mapping[str, Any] | None = None,
    shapes: str | None = None,
    parameters: Sequence[Tensor] = (),
    with_noise: bool = True,
) -> Maker:
    """The formula's arguments, in the dtype and on the device of `like`, with its own shapes unless others are given.

    A module's `parameters` are the last of them, and fix the sizes that they have.
    """
    arguments = [argument for argument in formula.arguments if with_noise or argument.kind != "noise"]
    names = [argument.name for argument in arguments]
    given = Shapes(shapes)
    if len(given.lengths) + len(parameters) > len(names):
        count = f"{len(given.lengths)} shapes and {len(parameters)} parameters"
        raise UsageError(f"the formula {formula.name} takes ({', '.join(names)}), but there are {count}")
    held = dict(zip(names[len(names) - len(parameters) :], parameters, strict=True))

    def sizes_of(known: Mapping[str, Shape]) -> dict[str, Any]:
        arrays = {name: np.broadcast_to(0, shape) for name, shape in known.items()}
        try:
            return formula.sizes_of(*(arrays.get(argument.name) for argument in formula.arguments))
        except ValueError as error:
            listed = ", ".join(f"{name}{list(shape)}" for name, shape in known.items())
            raise UsageError(f"the shapes ({listed}) do not fit {formula.name}: {error}") from None

    fixed = {name: tuple(parameter.shape) for name, parameter in held.items()}
    pinned = sizes_of(fixed) if fixed else {}
    free = given.names if given.lengths else [name for name in formula.size_names if name not in pinned]

    def formula_sizes(draw: Draw) -> dict[str, Any]:
        if given.lengths:
            return sizes_of(fixed | dict(zip(names, shapes_at(given.lengths, draw.sizes), strict=False)))
        return pinned | draw.lengths

    def choices(name: str, draw: Draw) -> Array:
        end, sentinel = formula.choices(name, formula_sizes(draw))
        return np.array([*range(end), *([] if sentinel is None else [sentinel] * math.ceil(end * SENTINEL_SHARE))])

    sources: list[Source] = []
    for name, argument in zip(names, arguments, strict=True):
        if name in held:
            sources.append(Floats(name, held[name], is_parameter=True))
        elif argument.kind == "index":
            sources.append(Labels(name, like.long(), functools.partial(choices, name), is_example=False))
        else:
            sources.append((Noise if argument.kind == "noise" else Floats)(name, like, is_example=False))
    by_name = functools.cache(lambda items: formula.shapes(dict(items)))

    def shapes_of(draw: Draw) -> list[Shape]:
        found = by_name(tuple(formula_sizes(draw).items()))
        return [found[name] for name in names]

    maker = Maker(sources, allowed_sizes(free, sizes), shapes_of)
    maker.rules = Rules(formula, dict(enumerate(names)))
    if not given.lengths:
        from gradproof.symbolic.fitting import SizeTests

        maker.size_tests = SizeTests(formula.formula)
        maker.ordinary = maker.taken(maker.ordinary, maker.axes)
    return maker


def after_shapes(
    layer: Any, like: Tensor, sizes: Mapping[str, Any] | None, shapes: str, parameters: Mapping[str, Tensor]
) -> Maker:
    """Floating arguments of these shapes, and then a module's parameters."""
    given = Shapes(shapes)
    sources = [Floats(name, like, is_example=False) for name in argument_names(layer, len(given.lengths))]
    sources += [Floats(f"self.{name}", parameter, is_parameter=True) for name, parameter in parameters.items()]
    fixed = [tuple(parameter.shape) for parameter in parameters.values()]
    return Maker(sources, allowed_sizes(given.names, sizes), lambda draw: shapes_at(given.lengths, draw.sizes) + fixed)


def after_example(call: LayerCall, shapes: str | None, sizes: Mapping[str, Any] | None) -> Maker:
    """Tensors like those of a call, with the axes that `shapes` names free to change."""
    slots, passed = call.slots, list(call.arguments.slot_of.values())
    given = Shapes(shapes, [(slots[k].name, call.sparse.get(k, slots[k].tensor)) for k in passed])
    lengths = [[Length(length) for length in slot.tensor.shape] for slot in slots]
    for k, found in zip(passed, given.lengths, strict=False):
        if slots[k].captured and any(length.name for length in found):
            raise UsageError(f"{slots[k].name} is a parameter of the module, so its shape cannot vary")
        if k in call.sparse and any(length.name for length in found):
            raise UsageError(f"{slots[k].name} is sparse, so shapes= cannot vary it; make the arguments with inputs=")
        lengths[k] = lengths[k] if k in call.sparse else found
    named = zip(call.arguments.names, call.arguments.leaves, strict=True)
    sources = sources_for(slots, lengths, given.sizes, {name: leaf for name, leaf in named if type(leaf) is int})
    maker = Maker(sources, allowed_sizes(given.names, sizes), lambda draw: shapes_at(lengths, draw.sizes))
    maker.ordinary = maker.ordinary.with_sizes(given.sizes)
    maker.lengths = [() if slots[k].captured or k in call.sparse else each for k, each in enumerate(lengths)]
    return maker
