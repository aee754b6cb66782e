"""The precision that a layer works in, which can be lower than its dtype."""

import sys
from contextlib import ExitStack, nullcontext, suppress
from typing import Any, Self

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from gradproof.checking.call import Call, LayerError
from gradproof.checking.tensors import Draws, Tensors, dtype_name, finite, narrow, peak, wide

aten = torch.ops.aten
MATRIX_PRODUCTS = {aten.mm, aten.bmm, aten.addmm, aten.baddbmm, aten.addbmm}
SINGLE_EPS, TF32_EPS = 2.0**-23, 2.0**-10
OVERFLOW_ROOM = 32
"""A result within this factor of the largest number of its dtype may overflow on the way."""
STEP_ULPS = 32
SAMPLE = 1024
"""The entries of each output that are looked at."""
FORMATS = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
# Values that fill a format's mantissa this many times, and never exceed it, were rounded to it.
FULL_MANTISSAS = 3


class OperatorMode(TorchDispatchMode):
    """Sees every operator that torch runs."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._stances: list[ExitStack] = []

    def __enter__(self) -> Self:
        self._stances.append(ExitStack())
        # Compiled code that meets a mode would stay eager for good.
        if len(self._stances) == 1 and "torch._dynamo" in sys.modules:
            self._stances[0].enter_context(torch.compiler.set_stance("force_eager"))
        super().__enter__()  # type: ignore[no-untyped-call]
        return self

    def __exit__(self, *error: Any) -> None:
        with self._stances.pop():
            super().__exit__(*error)  # type: ignore[no-untyped-call]

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # The default imports the compiler, which takes seconds.


class _Watch(OperatorMode):
    """Notes the formats that values are rounded to."""

    def __init__(self) -> None:
        super().__init__()
        self.dtypes: set[torch.dtype] = set()
        self.tf32 = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        operator = getattr(func, "overloadpacket", None)
        if operator in (aten._to_copy, aten.copy_):
            source = args[operator is aten.copy_]
            if _narrows(source, result) and not torch.equal(
                finite(result.to(source)), finite(source.expand_as(result))
            ):
                self.dtypes.add(result.dtype)
        elif isinstance(result, Tensor) and result.dtype == torch.float32 and result.is_cuda:
            self.tf32 |= operator in MATRIX_PRODUCTS and torch.backends.cuda.matmul.fp32_precision == "tf32"
            self.tf32 |= operator is aten.convolution and torch.backends.cudnn.conv.fp32_precision == "tf32"  # type: ignore[attr-defined]
        return result


def _narrows(source: Any, result: Tensor) -> bool:
    both = isinstance(source, Tensor) and source.dtype in FORMATS and result.dtype in FORMATS
    return both and source.layout == torch.strided and FORMATS.index(result.dtype) < FORMATS.index(source.dtype)


class Precision:
    """Starts from the dtypes of the variables and outputs. `measure` looks inside; it is called only when needed."""

    def __init__(self, call: Call, outputs: Tensors) -> None:
        self._call, self._measured = call, False
        self.dtype, self.eps, self.name = torch.float64, 0.0, ""
        self.tiny, self.max = 0.0, torch.finfo(torch.float64).max
        for dtype in {tensor.dtype for tensor in (*call.point, *outputs)}:
            self.lower(dtype)

    def lower(self, dtype: torch.dtype) -> None:
        info = torch.finfo(dtype)
        self.tiny, self.max = max(self.tiny, info.tiny), min(self.max, info.max)
        if info.eps > self.eps:
            self.dtype, self.eps, self.name = dtype, info.eps, dtype_name(dtype)

    @property
    def is_half(self) -> bool:
        return self.eps >= TF32_EPS

    def measure(self) -> bool:
        """Lower the precision to what the forward pass is seen to use. True if that changed it."""
        if self._measured or self.dtype == torch.bfloat16:
            return False
        self._measured, before = True, self.eps
        draws, watch = Draws(0), _Watch()
        outputs: Tensors = []
        for watched in (True, False, False):
            # Round example values would survive any cast, so fill their mantissas.
            point = [narrow(wide(x) * (1 - draws.signed(x).abs() / 64), x) for x in self._call.point]
            with suppress(LayerError), watch if watched else nullcontext():
                outputs += [y.reshape(-1)[:SAMPLE].clone() for y in self._call.values(point)]
        for dtype in watch.dtypes | _formats_filled(outputs):
            self.lower(dtype)
        hidden = self._hidden_eps(point) if self.eps == before and not self.is_half else None
        if hidden == SINGLE_EPS:
            self.lower(torch.float32)
        if (watch.tf32 or hidden == TF32_EPS) and self.eps < TF32_EPS:
            self.eps, self.name = TF32_EPS, "tf32"
        return self.eps > before

    def _hidden_eps(self, point: Tensors) -> float | None:
        """The precision of a kernel that cannot be watched: it ignores the last bits of its arguments, yet follows
        steps of a few units of a narrower format smoothly."""
        draws = Draws(1)
        ray = [wide(x) * draws.signed(x) for x in point]

        def at(step: float) -> Tensor:
            moved = [narrow(torch.add(wide(x), finite(d), alpha=step), x) for x, d in zip(point, ray, strict=True)]
            return finite(torch.cat([wide(y).reshape(-1)[:SAMPLE] for y in self._call.values(moved)]))

        with suppress(LayerError, RuntimeError):  # The outputs may change shape.
            start = at(0.0)
            eps = SINGLE_EPS if self.eps < SINGLE_EPS else TF32_EPS
            still = at(max(STEP_ULPS * self.eps, eps / STEP_ULPS**2)) == start
            if still.sum() * 4 < start.count_nonzero():
                return None
            first, second, third = (at(k * STEP_ULPS * eps) - start for k in (1, 2, 3))
            # Outputs that barely move, or lie in a tail, are still for other reasons.
            counts = third.abs() / 3 > 4 * eps * start.abs().clamp(min=peak(start) / STEP_ULPS)
            rough = (third - 3 * second + 3 * first)[counts].abs().sum() / third[counts].abs().sum()
            if still[counts].double().mean() > 0.5 and rough < 1.5 / STEP_ULPS:
                return eps
        return None


def _formats_filled(outputs: Tensors) -> set[torch.dtype]:
    """The narrower format that all outputs were rounded to, if any: this sees through kernels that torch does not."""
    if not outputs:
        return set()
    values = finite(torch.cat([wide(y).cpu() for y in outputs])).unique()
    mantissas = torch.frexp(values).mantissa
    for dtype in FORMATS[:-1]:
        scaled = mantissas * (2 / torch.finfo(dtype).eps)
        if torch.equal(scaled, scaled.round()):
            if dtype == torch.float32:
                return {dtype} if (scaled % 256 != 0).sum() >= FULL_MANTISSAS - 1 else set()
            # A fixed-point grid fills the mantissa only in its top binade; a float format does in all.
            binades = torch.frexp(values[scaled % 2 == 1].abs()).exponent.unique()
            return {dtype} if len(binades) >= FULL_MANTISSAS else set()
    return set()
