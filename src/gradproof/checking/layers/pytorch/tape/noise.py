"""Running wide code as if it were rounded: values are disturbed a little, operator by operator."""

import math
from collections.abc import Callable
from typing import Any, Self
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from gradproof.checking.layers.base import Noise
from gradproof.checking.layers.pytorch.tape.operators import (
    COMPARING,
    KINKED,
    PRODUCTS,
    SUMS,
    OperatorMode,
    each,
    memory_of,
    run_in_room,
    tensors_among,
    traits,
)
from gradproof.checking.layers.pytorch.tape.record import Step
from gradproof.checking.numerics import policy
from gradproof.checking.numerics.precision import DOUBLE, precision_of
from gradproof.checking.numerics.tensors import Draws, Tensors, cast, is_inexact, room


class Disturber(OperatorMode):
    def __init__(self, noise: Noise, is_ours: bool) -> None:
        """`is_ours` says that none of the user's code sees the results."""
        super().__init__()
        self.noise, self._draws, self._is_ours = noise, Draws(noise.seed), is_ours
        self.amplitude = noise.amplitude

    def run(self, func: Any, args: Any, kwargs: Any) -> Any:
        return run_in_room(func, args, kwargs) if self._is_ours else func(*args, **kwargs)

    def disturb(self, value: Any, in_place: bool = False, times: int = 1) -> Any:
        """Zeros and infinities stay as they are."""
        if not isinstance(value, Tensor) or not is_inexact(value) or value.layout != torch.strided:
            return value
        if value._is_zerotensor() or (in_place and 0 in value.stride()):
            return value
        factors = self._draws.factors(value, self.amplitude * times)
        if self.noise.exact_in and not value.is_complex():
            rounds = cast(cast(value, self.noise.exact_in), value.dtype).ne_(value)
            factors = torch.lerp(rounds.new_ones(()), factors, rounds, out=rounds)
        out = value if in_place else room(value, value.dtype)
        return torch.mul(value, factors, out=torch.empty_like(value) if out is None else out)


class Results(Disturber):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        known, kwargs = traits(func), kwargs or {}
        if known.expansion and not self.noise.exact_in:
            with self:
                return known.expansion(*args, **kwargs)
        if self.noise.exact_in and (known.name in KINKED | COMPARING or known.is_exact):
            args = each(self._as_rounded, args)
        returned = self.run(func, args, kwargs)
        # An infinite order makes a norm a maximum, which its derivative finds again by comparing.
        if not known.is_exact and not any(isinstance(arg, float) and math.isinf(arg) for arg in args):
            for result in tensors_among(returned):
                terms = (
                    args[0].numel() // max(result.numel(), 1) if self.noise.accumulates and known.name in SUMS else 0
                )
                # A power of two, since each amplitude has its own table of factors.
                times = 1 << int(math.sqrt(terms) / policy.SHORT_SUM).bit_length()
                self.disturb(result, in_place=True, times=times)
        return returned

    def _as_rounded(self, bound: Any) -> Any:
        """A bound such as 0.99 is rounded too, so a value of 0.99 in the same dtype may be on either side of it."""
        is_rounded = type(bound) is float and torch.tensor(bound, dtype=self.noise.exact_in).item() != bound
        return bound * (1 + self.amplitude) if is_rounded else bound

    def as_recorded(self, step: Step, run: Callable[[], Any]) -> Any:
        """Run a step of a tape with the amplitude as a multiple of the rounding that it really had."""
        inside = min(step.rounding.unit, precision_of(torch.float32).unit)  # Half-precision kernels round only once.
        self.amplitude = self.noise.amplitude * inside
        with self:
            returned = run()
        if step.rounding != DOUBLE:
            self.amplitude = self.noise.amplitude * step.rounding.unit
            for result in tensors_among(returned):
                self.disturb(result.data, in_place=True)
        return returned


class Products(Disturber):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return func(*(each(self.disturb, args) if traits(func).name in PRODUCTS else args), **(kwargs or {}))


class Terms(Disturber):
    """Disturbs each use of a value that comes from the cotangents. The gradient is linear in those, so no kink is
    crossed, and what shows is the size of the terms that make each entry."""

    def __init__(self, noise: Noise, is_ours: bool) -> None:
        super().__init__(noise, is_ours)
        self._linear: WeakValueDictionary[int, Any] = WeakValueDictionary()

    def following(self, tensors: Tensors) -> Self:
        self._linear.update({id(memory): memory for memory in map(memory_of, filter(is_inexact, tensors))})
        return self

    def _is_linear(self, value: Any) -> bool:
        return isinstance(value, Tensor) and id(memory_of(value)) in self._linear

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        known, kwargs = traits(func), kwargs or {}
        if known.is_factory or func.is_view or not any(map(self._is_linear, tensors_among(args))):
            return func(*args, **kwargs)
        if known.expansion and torch.Tag.pointwise not in func.tags:
            with self:
                return known.expansion(*args, **kwargs)
        if not known.is_exact:
            kept = int(known.writes)
            args = (*args[:kept], *each(lambda x: self.disturb(x) if self._is_linear(x) else x, args[kept:]))
        returned = self.run(func, args, kwargs)
        self.following(tensors_among(returned))
        return returned


DISTURBERS = {"terms": Terms, "results": Results, "products": Products}
