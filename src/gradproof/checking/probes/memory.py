"""What a kernel may wrongly assume of memory: that it is zero, that it goes on, that 32 bits can index it."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gradproof.checking.layers.base import LayerError
from gradproof.checking.layers.pytorch.running.layouts import (
    INT32,
    Layout,
    NoRoom,
    Plan,
    arrange,
    beside_nan,
    far_apart,
)
from gradproof.checking.layers.pytorch.tape.operators import OperatorMode, poison, tensors_among, traits
from gradproof.checking.probes.base import Baseline, Failures


class Poisoning(OperatorMode):
    acts_on_ranks = True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.namespace not in ("aten", "prims"):
            return self.inside(func, args, kwargs)
        returned = func(*args, **kwargs)
        poison(traits(func), returned)
        return returned


class _Sparing(OperatorMode):
    """Stops code that would touch all the memory between slices that are far apart."""

    acts_on_ranks = True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        known = traits(func)
        sizes = [x.numel() for x in tensors_among(args)] * (not func.is_view and known.name != "index")
        shapes = [arg for arg in args if type(arg) is list and all(type(size) is int for size in arg)]
        sizes += [math.prod(shape) for shape in shapes[:1] if known.is_factory]
        if max(sizes, default=0) >= INT32 // 2 and not _is_copy_to_itself(known.name, args):
            raise NotImplementedError("it would touch all the memory that the strides span")
        return func(*args, **(kwargs or {}))


def _is_copy_to_itself(name: str, args: Any) -> bool:
    return name == "set" or (name == "copy" and args[0].is_set_to(args[1]))


def unwritten_memory(plain: Baseline) -> Failures:
    """Parts of what `empty` returned that are never written. They often hold zeros, or the last result."""
    if plain.start.hand_written:
        mode = Poisoning()
        run = plain.call.within(lambda: mode).forward()
        yield from plain.same_pass("with NaN in all that `empty` returns", run, within=lambda _: mode)


def out_of_bounds(plain: Baseline) -> Failures:
    """Loads before the start or past the end of a tensor, whose values are then multiplied by zero."""
    if plain.start.hand_written:
        inputs, cotangents = _plans(plain, beside_nan)
        run = plain.call.forward(arrange=partial(arrange, inputs))
        when = "with NaN before and after each argument and cotangent in memory"
        if plain.draws_the_same(run):
            yield from plain.same_pass(when, run, arrange=partial(arrange, cotangents))


def large_offsets(plain: Baseline) -> Failures:
    """Offsets that are computed in 32 bits."""
    if not plain.start.hand_written:
        return
    try:
        yield from _far_apart(plain)
    except NoRoom as error:
        plain.not_checked["large_offsets"] = str(error)
    except LayerError as error:
        if error.stage != "forward":
            raise
        plain.not_checked["large_offsets"] = f"the {error}"
    for backend in map(torch.get_device_module, plain.call.state.accelerators):
        if hasattr(backend, "empty_cache"):
            backend.empty_cache()


def _far_apart(plain: Baseline) -> Failures:
    (inputs, cotangents), mode, call = _plans(plain, far_apart), _Sparing(), plain.call
    when = "whose strides reach past 2^31 entries"
    if cotangents:
        gradients = call.forward().backward(
            plain.cotangents, arrange=partial(arrange, cotangents), within=lambda _: mode
        )
        yield from plain.same_gradients(f"with a cotangent {when}", gradients)
    # Parameters are contiguous in training, so a layer may take them to be.
    if inputs := {k: layout for k, layout in inputs.items() if not call.slots[k].captured}:
        run = call.within(lambda: mode).forward(arrange=partial(arrange, inputs))
        if plain.draws_the_same(run):
            yield from plain.same_pass(f"with arguments {when}", run, within=lambda _: mode)


def _plans(plain: Baseline, layout_of: Callable[[Tensor], Layout | None]) -> list[Plan]:
    """For the arguments and for the cotangents. A layer that is known to need one layout for them gets no other."""
    sides = {"input_layout": plain.call.given, "grad_output_layout": plain.start.run.native}
    return [
        {k: layout for k, x in enumerate(tensors) if probe not in plain.waived and (layout := layout_of(x))}
        for probe, tensors in sides.items()
    ]
