"""Recording the calls of hand-written backward passes while any code runs, without changing what it computes."""

import sys
import threading
from collections import Counter
from collections.abc import Hashable
from types import FrameType
from typing import Any, Self
from weakref import WeakKeyDictionary, WeakMethod

import torch
from torch import Tensor, nn
from torch.autograd.function import _SingleLevelFunction
from torch.utils.checkpoint import CheckpointFunction

from gradproof import attempts
from gradproof.checking.layers.pytorch.catching.ops import Op, op_of
from gradproof.checking.layers.pytorch.catching.saved import SavedCall, autocast_now, copied, extent, is_opaque, kind_of
from gradproof.checking.layers.pytorch.tape.operators import tensors_among
from gradproof.checking.layers.pytorch.values.arguments import Arguments
from gradproof.checking.numerics import policy
from gradproof.errors import UsageError

COMPILED = "compiled code", "torch.compile hides the ops inside it; run it uncompiled, or with TORCHDYNAMO_DISABLE=1"
REENTRANT = "reentrant checkpoints", "the ops inside one build their graph only in a backward pass, and none was run"


class Recording:
    """Within it, the first and the latest of each distinct call that builds a graph are saved: the values that training
    starts from, such as weights of one, hide faults."""

    def __init__(self, model: nn.Module | None = None) -> None:
        self.counts = Counter[Op]()
        self.left_out: dict[str, str] = {}
        """What could not be seen, with reasons."""
        self.unsaved: dict[Op, str] = {}
        """The ops of which some call is not kept, and why."""
        self.is_paused = False
        self._saved: dict[Hashable, list[SavedCall]] = {}
        self._taken, self._kept, self._entries = Counter[Hashable](), Counter[Hashable](), Counter[str]()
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

    def take(self) -> list[list[SavedCall]]:
        """For each distinct call since the last time, what is saved of it. Their memory may then be used for others."""
        with self._lock:
            saved, self._saved = self._saved, {}
            self._taken.update(saved.keys())
            self._entries.clear()
        return list(saved.values())

    @property
    def is_listening(self) -> bool:
        """A check makes calls of its own, in its thread and in those that autograd has for devices."""
        is_autograds = type(threading.current_thread()).__name__ == "_DummyThread"
        checks = attempts.under_way if is_autograds else {attempts.current.get()} - {None}
        return not self.is_paused and checks <= self._ours

    def _name(self, root: nn.Module) -> None:
        for path, module in root.named_modules():
            self._paths.setdefault(module, path.removeprefix("_orig_mod.") or type(root).__name__)

    def _path(self, frame: FrameType | None) -> str:
        modules: list[nn.Module] = []
        while frame:
            # Only these frames are read: that keeps a frame's variables alive, and theirs are anyway.
            owner = frame.f_locals.get("self") if frame.f_code is nn.Module._call_impl.__code__ else None
            if isinstance(owner, nn.Module) and isinstance(owner, Hashable):
                if not modules and owner in self._paths:
                    return self._paths[owner]
                modules.append(owner)
            frame = frame.f_back
        for module in reversed(modules):
            self._name(module)
        return self._paths[modules[0]] if modules else ""

    def copy(self, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any], frame: FrameType) -> SavedCall | None:
        """Before the call, which may write to its arguments."""
        try:
            return self._copy(
                op, Arguments(args, kwargs, [f"argument {k}" for k in range(len(args))]), self._path(frame)
            )
        except Exception as error:  # The audited code must go on, whatever its arguments are.
            self.unsaved[op] = str(error) if isinstance(error, UsageError) else f"copying them raised {error!r:.100}"
            return None

    def _copy(self, op: Op, arguments: Arguments, path: str) -> SavedCall | None:
        tensors = [x for x in arguments.leaves if isinstance(x, Tensor)]
        if torch._C._are_functorch_transforms_active() or any(map(is_opaque, tensors)):
            raise UsageError("calls on tensors without plain memory, or under torch.func, cannot be saved")
        autocast, name = autocast_now(), op.full_name
        key = (path, kind := (op, autocast, *kind_of(arguments)))
        if self._taken[key] >= policy.MOST_REPEATS:
            return None
        is_full = self._kept[name] >= policy.MOST_CALLS or self._kept[name, path] >= policy.MOST_CALLS_AT_A_PLACE
        if is_full and not (key in self._saved or key in self._taken):
            raise UsageError(
                f"at most {policy.MOST_CALLS_AT_A_PLACE} are kept of one module, and {policy.MOST_CALLS} in all"
            )
        sizes = list(map(extent, tensors))
        if key not in self._saved and (
            max(sizes) > policy.LARGEST_SAVED or self._entries[name] + sum(sizes) > policy.MOST_SAVED
        ):
            limits = (
                f"at most {policy.LARGEST_SAVED:,} entries of a tensor are kept, and {policy.MOST_SAVED:,} of an op"
            )
            raise UsageError(f"{limits}; audit a smaller batch")
        return SavedCall(op, path, kind, *copied(arguments), autocast, sum(sizes))

    def keep(self, op: Op, call: SavedCall | None) -> None:
        """After the call, if it did not raise."""
        with self._lock:
            self.counts[op] += 1
            if call is None:
                return
            if (key := (call.path, call.kind)) not in self._saved:
                self._entries[op.full_name] += call.entries
                self._kept.update([] if key in self._taken else [op.full_name, (op.full_name, call.path)])
            self._saved[key] = [*self._saved.get(key, [])[:1], call]


recordings: list[Recording] = []
"""Those that are open."""


def _apply(function: Any, *args: Any, **kwargs: Any) -> Any:
    """`Function.apply` ends in its base class, also if it was bound before the recording began."""
    run = super(_SingleLevelFunction, function).apply
    if not (
        torch.is_grad_enabled() and any(isinstance(x, Tensor) and x.requires_grad for x in (*args, *kwargs.values()))
    ):
        return run(*args, **kwargs)
    if torch.compiler.is_compiling() or function.__name__ in ("CompiledFunction", "ApplyTemplate"):
        for recording in recordings:
            recording.left_out.update([COMPILED])
        return run(*args, **kwargs)
    listening, op = [each for each in recordings if each.is_listening], op_of(function)
    frame, given = sys._getframe(1), (args, kwargs)
    if op and not isinstance(op.definition, type):  # Only this caller has the arguments as the custom op takes them.
        while frame.f_code.co_name != "autograd_impl" and frame.f_back:
            frame = frame.f_back
        given = frame.f_locals["args"], frame.f_locals["keyword_only_args"]
    calls = [each.copy(op, *given, frame) if op else None for each in listening]
    returned = run(*args, **kwargs)
    nodes = [y.grad_fn for y in tensors_among(returned) if isinstance(y.grad_fn, function._backward_cls)][:1]
    for recording, call in zip(listening, calls, strict=True):
        if op:
            recording.keep(op, call)
        for node in nodes:
            if call:
                node.register_hook(_weakly(call))
            elif function is CheckpointFunction:
                recording.left_out.update([REENTRANT])
                node.register_hook(lambda *_, left_out=recording.left_out: left_out.pop(REENTRANT[0], None) and None)
    return returned


def _weakly(call: SavedCall) -> Any:
    """A hook that does not keep a call alive once a later one has replaced it."""
    method = WeakMethod(call.note_backward)
    return lambda *found: (note := method()) and note(*found)
