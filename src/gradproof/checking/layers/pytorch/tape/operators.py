"""Watching torch's operators, and what is known of each."""

import functools
import sys
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode_stack

from gradproof.checking.numerics.tensors import HUGE, is_inexact, room


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


ROUNDING = _names("ceil floor round sgn sign trunc")
SELECTING = ROUNDING | _names(
    """abs adaptive_max_pool2d adaptive_max_pool3d amax amin aminmax clamp clamp_max clamp_min cummax cummin fmax fmin
    hardshrink hardtanh kthvalue max max_pool2d_with_indices max_pool3d_with_indices maximum median min minimum mode
    nanmedian relu sort threshold topk"""
)
KINKED = SELECTING | _names("_prelu_kernel fmod frac hardsigmoid hardswish leaky_relu remainder softshrink")
COMPARING = _names("ge gt le lt")
MOVING = _names(
    """_to_copy _unsafe_view cat clone constant_pad_nd copy embedding fill flip gather hardtanh_backward index
    index_select masked_fill masked_select neg repeat roll scatter_reduce select_backward slice_backward stack
    threshold_backward tril triu where zero"""
)
RESHAPING = _names("as_strided squeeze t transpose unsqueeze")
PRODUCTS = _names("_scaled_mm addbmm addmm baddbmm bmm convolution convolution_backward dot mm mv")
SUMS = _names("linalg_vector_norm mean nansum sum var")
FUSED = _names(
    """_log_softmax _log_softmax_backward_data _softmax _softmax_backward_data elu_backward gelu gelu_backward
    log_sigmoid_backward logsumexp mish_backward native_batch_norm native_batch_norm_backward native_group_norm
    native_group_norm_backward native_layer_norm native_layer_norm_backward sigmoid_backward silu_backward
    softplus_backward tanh_backward"""
)
"""Operators that cancel inside. Their parts show how far rounding is amplified."""


class Traits(NamedTuple):
    name: str
    """Without the underscore of an operator that works in place."""
    is_factory: bool
    """It takes at most the shape of its operands."""
    is_exact: bool
    """It only moves or selects values, so it rounds nothing."""
    writes: bool
    expansion: Callable[..., Any] | None
    view: Any
    """For an operator that changes a tensor's shape in place, the one that returns such a view."""


@functools.cache
def traits(operator: Any) -> Traits:
    from torch._decomp import decomposition_table

    name, schema = operator.overloadpacket.__name__.removesuffix("_"), operator._schema
    takes_tensors = any("Tensor" in str(argument.type) for argument in schema.arguments)
    is_factory = not takes_tensors or name.endswith("_like") or name.startswith("new_")
    is_exact = is_factory or name in SELECTING | MOVING or operator.is_view or torch.Tag.inplace_view in operator.tags
    expansion, view = decomposition_table.get(operator) if name in FUSED else None, None
    if name in RESHAPING and schema.is_mutable:
        view = getattr(getattr(torch.ops.aten, name), schema.overload_name or "default", None)
    return Traits(name, is_factory, is_exact, schema.is_mutable, expansion, view)


@functools.cache
def _with_out(operator: Any) -> Any:
    """Of an operator that works entry by entry, the overload that takes `out=`."""
    if torch.Tag.pointwise not in operator.tags or not (other := getattr(operator.overloadpacket, "out", None)):
        return None
    ours, theirs = ([argument.type for argument in each._schema.arguments] for each in (operator, other))
    return other if ours == theirs[:-1] else None


def run_in_room(operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Run an operator, with its result in `room` if that is large and its shape and layout are plain to see."""
    operands = tensors_among(args) if _with_out(operator) else []
    if operands and (like := max(operands, key=Tensor.numel)).numel() >= HUGE:
        is_plain = all(x.layout == torch.strided and x.is_contiguous() for x in operands)
        if is_plain and torch.broadcast_tensors(*operands)[0].shape == like.shape:
            empty = [x.new_empty(0) if isinstance(x, Tensor) and x.ndim else x for x in args]
            if (out := room(like, operator(*empty, **kwargs).dtype)) is not None:
                return _with_out(operator)(*args, **kwargs, out=out)
    return operator(*args, **kwargs)


def poison(operator: Traits, result: Any) -> None:
    """Fill what `empty` returns, so that runs repeat and what a hidden kernel writes there is missed at once."""
    if operator.is_factory and "empty" in operator.name and is_inexact(result):
        result.fill_(torch.nan)


def each(change: Callable[[Any], Any], values: Any) -> Any:
    """Apply a change to an operator's arguments or results, which nest only in lists and tuples."""
    return type(values)([each(change, v) for v in values]) if type(values) in (list, tuple) else change(values)


def by_name(func: Any, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """An operator's arguments, by the names in its schema."""
    return dict(zip((argument.name for argument in func._schema.arguments), args, strict=False)) | kwargs


def tensors_among(*values: Any) -> list[Tensor]:
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif type(value) in (list, tuple):
            found += tensors_among(*value)
    return found


def memory_of(tensor: Tensor) -> object:
    """What a tensor shares with its views."""
    try:
        return tensor.untyped_storage()
    except (RuntimeError, NotImplementedError):  # Sparse tensors have none.
        return tensor


def is_freed(tensor: Tensor) -> bool:
    """Some layers shrink a storage to nothing, and to read it then would end the process."""
    memory = memory_of(tensor)
    return (
        isinstance(memory, torch.UntypedStorage)
        and not memory.nbytes()
        and tensor.numel() > 0
        and not tensor._is_zerotensor()
    )


class OperatorMode(TorchDispatchMode):
    """Sees every operator that torch runs."""

    acts_on_ranks = False
    """Whether a layer that spans processes makes one on each rank. It then takes no arguments and keeps no notes."""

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

    def inside(self, func: Any, args: Any, kwargs: Any) -> Any:
        """Run a custom op so that the operators within it are seen."""
        operands = tensors_among(args, *kwargs.values())
        key = getattr(torch._C.DispatchKey, operands[0].device.type.upper(), None) if operands else None
        if (
            key is None
            or func.namespace == "c10d"
            or any(type(x) not in (Tensor, torch.nn.Parameter) for x in operands)
        ):
            return func(*args, **kwargs)
        with self:
            return func.redispatch(torch._C.DispatchKeySet(key), *args, **kwargs)

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # The default imports the compiler, which takes seconds.


def is_watched() -> bool:
    return any(isinstance(mode, OperatorMode) for mode in _get_current_dispatch_mode_stack())
