"""Everything outside its arguments that a layer reads or moves: random generators, modules and what it closes over.

Each forward pass starts from the same state, and the user's state is put back at the end.
"""

import functools
import random
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from gradproof.checking.layers.pytorch.state.reach import Reach
from gradproof.checking.layers.pytorch.state.snapshot import Snapshot, refill
from gradproof.checking.numerics.tensors import CPU, widen

Undo = list[Callable[[], object]]

_GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)


def _snapshot(generator: Any) -> Callable[[], object]:
    """A function that puts the generator back to where it is now."""
    if isinstance(generator, np.random.Generator):
        return functools.partial(setattr, generator.bit_generator, "state", generator.bit_generator.state)
    if hasattr(generator, "getstate"):
        return functools.partial(generator.setstate, generator.getstate())
    state = generator.get_state()
    if isinstance(state, tuple):  # NumPy reads its key from a list many times faster than from an array.
        state = (state[0], state[1].tolist(), *state[2:])
    return functools.partial(generator.set_state, state)


class Isolable(Protocol):
    def isolate(self, seed: int, undo: Undo) -> None:
        """Prepare for passes. `undo` gets what puts everything back."""


@contextmanager
def isolated(seed: int, *parts: Isolable | None) -> Iterator[None]:
    """Within this, passes may be run and autograd is on. Afterwards all is as it was."""
    undo = [torch.clear_autocast_cache, *map(_snapshot, (torch.default_generator, np.random, random))]
    quiet = warnings.catch_warnings(action="ignore")  # The user did not make these calls.
    quiet.__enter__()
    undo.append(functools.partial(quiet.__exit__, None, None, None))
    try:
        for part in filter(None, parts):
            part.isolate(seed, undo)
        if torch.is_grad_enabled() and not torch.is_inference_mode_enabled():
            yield
        else:
            with torch.inference_mode(False), torch.enable_grad():
                yield
    finally:
        with ExitStack() as steps:  # Each is taken, even if another raises.
            for step in undo:
                steps.callback(step)


@contextmanager
def autocasting(dtypes: Mapping[str, torch.dtype | None]) -> Iterator[None]:
    """Autocast on each kind of device to its dtype; off where that is None."""
    with ExitStack() as stack:
        for kind, dtype in dtypes.items():
            if dtype or torch.is_autocast_enabled(kind):
                stack.enter_context(torch.autocast(kind, dtype, enabled=dtype is not None))
        yield


def without_autocast(function: Callable[[list[Tensor]], Any], tensors: list[Tensor]) -> Any:
    with autocasting({tensor.device.type: None for tensor in tensors}):
        return function(tensors)


@functools.lru_cache(maxsize=64)
def _first_draws(seed: int) -> tuple[float, float]:
    return np.random.RandomState(seed).random(), random.Random(seed).random()


def _accelerators_in_use() -> set[torch.device]:
    """A layer may move its arguments to any of them. One that is not started yet is left so."""
    if (kind := torch.accelerator.current_accelerator()) is None:
        return set()
    backend = torch.get_device_module(kind)
    if not getattr(backend, "is_initialized", backend.is_available)():
        return set()
    return {torch.device(kind.type, index) for index in range(backend.device_count())}


class State:
    """The generators, modules and tensors that a layer can reach."""

    def __init__(self, reach: Reach | None, devices: Iterable[torch.device]) -> None:
        """Without `reach`, the layer is known to have no state and to draw nothing."""
        self.is_pure, self.reach = reach is None, reach or Reach()
        self.modules: list[nn.Module] = self.reach.of_type(nn.Module)
        self.tensors: list[Tensor] = self.reach.of_type(Tensor)
        self.generators = self.reach.of_type(_GENERATORS)
        self.accelerators = {device for device in devices if device.type not in ("cpu", "meta")}
        self.seed = 0
        self.passes = 0
        """How many forward passes have begun."""
        self.is_random = False
        """Whether the first forward pass drew random numbers."""
        self.rewinds_all = False
        """Whether each pass needs all state put back. Otherwise caches stay, so that a stale one shows."""
        self.snapshot: Snapshot | None = None
        self.draws_outside_torch: bool | None = None
        self._rewinds: list[Callable[[], object]] = []
        self._buffers: list[tuple[nn.Module, str, Tensor | None]] = []
        self._counters: list[tuple[nn.Module, dict[str, float]]] = []

    def isolate(self, seed: int, undo: Undo, captured: Sequence[Tensor] = ()) -> None:
        """Prepare for passes. `undo` gets what puts everything back. The caller swaps the data of `captured`."""
        self.seed = seed % 2**31
        self.passes += 1  # Graphs from an earlier stay are stale.
        self._rewinds = [_snapshot(generator) for generator in self.generators]
        undo += self._rewinds
        self._buffers = [(module, *named) for module in self.modules for named in module._buffers.items()]
        self._counters = [
            (module, {name: n for name, n in vars(module).items() if type(n) in (int, float)})
            for module in self.modules
        ]
        if self.modules or self.reach.bindings or self.reach.containers or self.tensors:
            self.snapshot = Snapshot(self.reach, set(map(id, captured)))
            undo.append(self._restore)
        for tensor in (*self.tensors, *captured):
            undo.append(functools.partial(refill, vars(tensor), dict(vars(tensor))))
            if tensor.is_leaf and not nn.parameter.is_lazy(tensor):
                undo.append(functools.partial(setattr, tensor, "grad", tensor.grad))
                tensor.grad = None
                if hooks := tensor._post_accumulate_grad_hooks:  # An optimiser may step in one.
                    undo.append(functools.partial(refill, hooks, dict(hooks)))
                    hooks.clear()
        if self.draws_outside_torch is None:
            self.accelerators |= _accelerators_in_use()
        for device in self.accelerators:
            backend = torch.get_device_module(device)
            undo.append(functools.partial(backend.set_rng_state, backend.get_rng_state(device), device))

    def rewind(self, draw: int = 0, keep_modules: bool = False, dtype: torch.dtype | None = None) -> None:
        """Prepare for a forward pass. Passes with the same `draw` see the same random numbers."""
        self.passes += 1
        if self.is_pure:
            return
        torch.clear_autocast_cache()  # It holds casts of the parameters, whose data changes between passes.
        seed = (self.seed + draw * 0x9E3779B1) % 2**32
        torch.default_generator.manual_seed(seed)
        for device in self.accelerators:
            state = torch.Generator(device).manual_seed(seed).get_state()
            torch.get_device_module(device).set_rng_state(state, device)
        if self.draws_outside_torch is not False:
            np.random.seed(seed)
            random.seed(seed)
        if draw == 0:
            for restore in self._rewinds:
                restore()
        if keep_modules:
            return
        if self.rewinds_all:
            self._restore()
        for module, numbers in self._counters:
            vars(module).update(numbers)
        for module, name, buffer in self._buffers:
            copy = None if buffer is None else buffer.detach().clone()
            module._buffers[name] = widen(copy, dtype) if dtype and copy is not None else copy

    def _restore(self) -> None:
        if self.snapshot:
            self.snapshot.restore(with_logs=self.rewinds_all)

    @contextmanager
    def seeded(self, seed: int) -> Iterator[None]:
        usual, self.seed = self.seed, seed
        try:
            yield
        finally:
            self.seed = usual

    def observe(self) -> None:
        """After the first forward pass, note which generators it used. Those outside torch are slow to seed."""
        if self.is_pure or self.draws_outside_torch is not None:
            return
        self.draws_outside_torch = (np.random.random(), random.random()) != _first_draws(self.seed)
        self.accelerators |= _accelerators_in_use()
        drew = [not torch.equal(torch.get_rng_state(), _seeded(CPU, self.seed))]
        drew += [
            not torch.equal(torch.get_device_module(device).get_rng_state(device), _seeded(device, self.seed))
            for device in self.accelerators
        ]
        self.is_random = self.draws_outside_torch or any(drew) or bool(self.generators)


@functools.lru_cache(maxsize=64)
def _seeded(device: torch.device, seed: int) -> Tensor:
    return torch.Generator(device).manual_seed(seed).get_state()
