"""Recording the calls of hand-written backward passes while any code runs, without changing what it computes."""

import sys
import threading
from collections import Counter
from collections.abc import Hashable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from enum import Enum
from types import FrameType
from typing import Any, Self
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.autograd.function import _SingleLevelFunction
from torch.utils._python_dispatch import _disable_current_modes

from gradproof import attempts
from gradproof.checking.layers.pytorch.catching.ops import Op, op_of
from gradproof.checking.layers.pytorch.values.arguments import Arguments
from gradproof.checking.layers.pytorch.values.names import identity_of
from gradproof.checking.layers.pytorch.values.nests import ATOMS
from gradproof.checking.layers.pytorch.values.subclasses import dressed, is_special, is_wrapper, plain
from gradproof.checking.numerics import policy
from gradproof.errors import UsageError

COMPILED = "compiled code", "torch.compile hides the ops inside it; run it uncompiled, or with TORCHDYNAMO_DISABLE=1"


@dataclass(frozen=True)
class SavedCall:
    op: Op
    path: str
    """Of the module that made the call; empty if there is none."""
    kind: Hashable
    """All that makes it distinct, but for the path."""
    args: list[Any]
    kwargs: dict[str, Any]
    autocast: tuple[tuple[str, torch.dtype], ...]

    @contextmanager
    def setting(self) -> Iterator[None]:
        """Autocast as it was, and no other."""
        with ExitStack() as stack:
            for device in _device_types():
                dtype = dict(self.autocast).get(device)
                if dtype or torch.is_autocast_enabled(device):
                    stack.enter_context(torch.autocast(device, dtype, enabled=dtype is not None))
            yield


def _device_types() -> list[str]:
    accelerator = torch.accelerator.current_accelerator()
    return ["cpu", accelerator.type] if accelerator else ["cpu"]


class Recording:
    """Within it, a copy of the arguments of each distinct call that builds a graph is saved."""

    def __init__(self, model: nn.Module | None = None) -> None:
        self.counts = Counter[Op]()
        self.left_out: dict[str, str] = {}
        """What could not be seen or kept, with reasons."""
        self.unsaved: dict[Op, str] = {}
        """The ops of which some call is not kept, and why."""
        self._saved: list[SavedCall] = []
        self._known: set[Hashable] = set()
        self._kept, self._entries = Counter[Hashable](), Counter[Op]()
        self._paths = WeakKeyDictionary[nn.Module, str]()
        self._lock, self._ours = threading.Lock(), set[attempts.Attempt]()
        if model is not None:
            self._name(model)

    def __enter__(self) -> Self:
        self._ours = set(attempts.under_way)
        recordings.append(self)
        _SingleLevelFunction.apply = classmethod(_apply)  # type: ignore[attr-defined]
        return self

    def __exit__(self, *_: object) -> None:
        recordings.remove(self)
        if not recordings:
            del _SingleLevelFunction.apply  # type: ignore[attr-defined]

    def take(self) -> list[SavedCall]:
        """The calls since the last time. Their memory may then be used for others."""
        with self._lock:
            saved, self._saved = self._saved, []
            self._entries.clear()
        return saved

    def forget(self) -> None:
        self._known -= {(call.path, call.kind) for call in self.take()}

    def _name(self, root: nn.Module) -> None:
        for path, module in root.named_modules():
            self._paths.setdefault(module, path.removeprefix("_orig_mod.") or type(root).__name__)

    def _path(self, frame: FrameType | None) -> str:
        modules: list[nn.Module] = []
        while frame:
            code = frame.f_code
            if code.co_name in ("forward", "_call_impl") and code.co_argcount:
                owner = frame.f_locals.get(code.co_varnames[0])
                if isinstance(owner, nn.Module) and isinstance(owner, Hashable):
                    if not modules and owner in self._paths:
                        return self._paths[owner]
                    modules.append(owner)
            frame = frame.f_back
        for module in reversed(modules):
            self._name(module)
        return self._paths[modules[0]] if modules else ""

    def note(self, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any], frame: FrameType) -> None:
        if attempts.under_way - self._ours:  # A check makes calls of its own.
            return
        with self._lock:
            self.counts[op] += 1
            try:
                self._save(op, Arguments(args, kwargs, [f"argument {k}" for k in range(len(args))]), self._path(frame))
            except UsageError as error:
                self.unsaved[op] = str(error)

    def _save(self, op: Op, arguments: Arguments, path: str) -> None:
        tensors = {id(x): x for x in arguments.leaves if isinstance(x, Tensor)}
        if torch._C._are_functorch_transforms_active() or any(map(_is_opaque, tensors.values())):
            raise UsageError("calls on tensors without plain memory, or under torch.func, cannot be saved")
        on = filter(torch.is_autocast_enabled, _device_types())
        autocast = tuple((device, torch.get_autocast_dtype(device)) for device in on)
        kind = (op, autocast, *arguments.names, *map(_kind, arguments.leaves))
        if (path, kind) in self._known:
            return
        if self._kept[op] >= policy.MOST_CALLS or self._kept[op, path] >= policy.MOST_CALLS_AT_A_PLACE:
            raise UsageError(
                f"at most {policy.MOST_CALLS_AT_A_PLACE} are kept of one module, and {policy.MOST_CALLS} in all"
            )
        sizes = [_extent(x) for x in tensors.values()]
        if max(sizes) > policy.LARGEST_SAVED or self._entries[op] + sum(sizes) > policy.MOST_SAVED:
            raise UsageError(
                f"at most {policy.LARGEST_SAVED:,} entries of a tensor are kept, and {policy.MOST_SAVED:,} of an op; "
                "audit a smaller batch"
            )
        with _disable_current_modes(), torch.no_grad():
            copies = {key: _copy(x) for key, x in tensors.items()}
        self._saved.append(
            SavedCall(op, path, kind, *arguments.rebuilt([copies.get(id(x), x) for x in arguments.leaves]), autocast)
        )
        self._known.add((path, kind))
        self._kept.update([op, (op, path)])
        self._entries[op] += sum(sizes)


recordings: list[Recording] = []
"""Those that are open."""


def _apply(function: Any, *args: Any, **kwargs: Any) -> Any:
    """`Function.apply` ends in its base class, also if it was bound before the recording began."""
    if torch.is_grad_enabled() and any(isinstance(x, Tensor) and x.requires_grad for x in (*args, *kwargs.values())):
        _note(function, args, kwargs, sys._getframe(1))
    return super(_SingleLevelFunction, function).apply(*args, **kwargs)


def _note(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], frame: FrameType) -> None:
    if torch.compiler.is_compiling() or function.__name__ == "CompiledFunction":
        for recording in recordings:
            recording.left_out.update([COMPILED])
    elif op := op_of(function):
        if op.layer is not function:  # Only this caller has the arguments as the custom op takes them.
            while frame.f_code.co_name != "autograd_impl" and frame.f_back:
                frame = frame.f_back
            args, kwargs = frame.f_locals["args"], frame.f_locals["keyword_only_args"]
        for recording in recordings:
            recording.note(op, args, kwargs, frame)


def _is_opaque(tensor: Tensor) -> bool:
    return is_wrapper(tensor) or tensor.is_meta or tensor.is_nested


def _kind(leaf: Any) -> Hashable:
    if isinstance(leaf, Tensor):
        strides = leaf.stride() if leaf.layout == torch.strided else leaf.layout
        return leaf.shape, strides, leaf.dtype, leaf.device, leaf.requires_grad
    # The text of a number tells 1 from True, and makes NaN equal to itself.
    return repr(leaf) if type(leaf) in ATOMS or isinstance(leaf, Enum) else identity_of(leaf)


def _extent(tensor: Tensor) -> int:
    if tensor.layout != torch.strided or not tensor.numel():
        return tensor.numel()
    spanned = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return max(spanned, tensor.numel())


def _copy(tensor: Tensor) -> Tensor:
    """With its strides, but not the memory around it."""
    values = plain(tensor).detach()
    if values.layout == torch.strided:
        distinct = tuple(slice(None if stride else 1) for stride in values.stride())
        copy = torch.empty_strided(values.shape, values.stride(), dtype=values.dtype, device=values.device)
        copy[distinct] = values[distinct]
    else:
        copy = values.clone()
    return (dressed(copy, tensor) if is_special(tensor) else copy).requires_grad_(tensor.requires_grad)
