"""From a draw to tensors, after an example or after a formula."""

import functools
import math
import random
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from gradproof.checking.explore.draw import Draw
from gradproof.checking.explore.sizes import (
    FEW_OPTIONS,
    MAX_ELEMENTS,
    Axes,
    Length,
    allowed_sizes,
    match_shapes,
    names_in,
    read_shapes,
    shapes_at,
    small_sizes,
)
from gradproof.checking.explore.sources import (
    Booleans,
    Floats,
    Labels,
    Limits,
    Noise,
    Outside,
    Permutation,
    Shape,
    Source,
    is_float_mask,
    is_permutation,
)
from gradproof.checking.explore.values import REGIONS, Array
from gradproof.checking.layers.pytorch.call import Slot
from gradproof.checking.layers.pytorch.prepare import LayerCall, argument_names
from gradproof.checking.numerics.tensors import CPU, Tensors, is_inexact
from gradproof.errors import UsageError

if TYPE_CHECKING:
    from gradproof.symbolic.derivation import Derivation

RESEEDS, REPAIRS = 3, 24
"""Values that break an `assume` are drawn again this often, and then from random regions this often."""
SENTINEL_SHARE = 0.25


class Maker:
    """Makes one tensor for each source."""

    def __init__(
        self,
        sources: Sequence[Source],
        axes: Axes,
        shapes: Callable[[Draw], Sequence[Shape]],
        sizes: Mapping[str, int] | None = None,
    ) -> None:
        self.sources, self.axes, self.shapes = list(sources), axes, shapes
        self.ordinary = Draw(sizes or small_sizes(axes), {source.name: source.kinds[0] for source in sources})
        self.rules: Rules | None = None
        # Listed sizes are tried whatever they cost, and so is the first of a range.
        self._shapes_within_limit(
            Draw({name: options[-1 if len(options) <= FEW_OPTIONS else 0] for name, options in axes.items()})
        )

    def largest(self, draw: Draw) -> int:
        """The number of entries in the largest tensor."""
        return max(map(math.prod, self.shapes(draw)), default=0)

    def _shapes_within_limit(self, draw: Draw) -> Sequence[Shape]:
        shapes = self.shapes(draw)
        for source, shape in zip(self.sources, shapes, strict=True):
            if math.prod(shape) > MAX_ELEMENTS and shape != source.like.shape:
                raise UsageError(f"{source.name}{list(shape)} would be over the limit of {MAX_ELEMENTS} entries")
        return shapes

    def make(self, draw: Draw) -> Tensors:
        shapes = self._shapes_within_limit(draw)
        if self.rules is None:
            return [source.make(draw, shape, Limits()) for source, shape in zip(self.sources, shapes, strict=True)]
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
            limits, has_domain = Limits(), k in self.names and isinstance(sources[k], Floats)
            if has_domain:
                # Only some kinds use kinks, and placing those that depend on a scalar takes algebra.
                needs_scalars = strict or "kinks" in draw.kinds[sources[k].name]
                domain = self._domain(self.names[k], tuple(scalars) if needs_scalars else ())
                limits = Limits((domain.low, domain.high), domain.kinks, strict)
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
    lengths = [] if shapes is None else read_shapes(shapes)
    if len(lengths) + len(parameters) > len(names):
        count = f"{len(lengths)} shapes and {len(parameters)} parameters"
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
    free = names_in(lengths) if lengths else [name for name in formula.size_names if name not in pinned]

    def formula_sizes(draw: Draw) -> dict[str, Any]:
        if lengths:
            return sizes_of(fixed | dict(zip(names, shapes_at(lengths, draw.sizes), strict=False)))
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
    return maker


def after_shapes(
    layer: Any, like: Tensor, sizes: Mapping[str, Any] | None, shapes: str, parameters: Mapping[str, Tensor]
) -> Maker:
    """Floating arguments of these shapes, and then a module's parameters."""
    lengths = read_shapes(shapes)
    sources = [Floats(name, like, is_example=False) for name in argument_names(layer, len(lengths))]
    sources += [Floats(f"self.{name}", parameter, is_parameter=True) for name, parameter in parameters.items()]
    fixed = [tuple(parameter.shape) for parameter in parameters.values()]
    return Maker(sources, allowed_sizes(names_in(lengths), sizes), lambda draw: shapes_at(lengths, draw.sizes) + fixed)


def after_example(call: LayerCall, shapes: str | None, sizes: Mapping[str, Any] | None) -> Maker:
    """Tensors like those of a call, with the axes that `shapes` names free to change."""
    slots, passed = call.slots, list(call.arguments.slot_of.values())
    lengths = [[Length(length) for length in slot.tensor.shape] for slot in slots]
    given: dict[str, int] = {}
    if shapes is not None:
        named, given = match_shapes(shapes, [(slots[k].name, slots[k].tensor) for k in passed])
        for k, found in zip(passed, named, strict=False):
            if slots[k].captured and names_in([found]):
                raise UsageError(f"{slots[k].name} is a parameter of the module, so its shape cannot vary")
            lengths[k] = found
    sources = [_source(k, slots, lengths, given) for k in range(len(slots))]
    return Maker(sources, allowed_sizes(given, sizes), lambda draw: shapes_at(lengths, draw.sizes), given)


def _source(k: int, slots: Sequence[Slot], lengths: Sequence[Sequence[Length]], sizes: Mapping[str, int]) -> Source:
    slot, tensor = slots[k], slots[k].tensor.detach()
    if tensor.layout != torch.strided or tensor.is_quantized or (is_inexact(tensor) and tensor.element_size() < 2):
        return Source(slot.name, tensor)
    if tensor.dtype == torch.bool:
        return Booleans(slot.name, tensor)
    if is_inexact(tensor) and (slot.varies or not is_float_mask(tensor)):
        return Floats(slot.name, tensor, is_parameter=slot.captured)
    pool = tensor.to(CPU, torch.float64 if is_inexact(tensor) else torch.int64).reshape(-1).numpy()
    if is_inexact(tensor) or not pool.size:
        return Labels(slot.name, tensor, lambda _: pool)
    others = [length for j, each in enumerate(lengths) if j != k for length in each]
    if is_permutation(tensor) and any(length.at(sizes) == tensor.shape[-1] for length in others):
        return Permutation(slot.name, tensor)
    # It may index any axis that is long enough, and a kernel may not check that it stays inside. Its own axes are
    # the least likely. A value equal to the length is a count.
    top = pool.max()
    bounds = [length for length in others if length.at(sizes) >= top]
    bounds = [length for length in bounds if not length.name or length not in lengths[k]] or bounds

    def inside(draw: Draw) -> Array:
        ends = [length.at(draw.sizes) + (length.at(sizes) == top) for length in bounds]
        return pool[pool < min(ends, default=math.inf)]

    return Labels(slot.name, tensor, inside)
