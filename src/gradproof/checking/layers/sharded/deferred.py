"""An asynchronous collective at its slowest: its results arrive only when it is waited for. No clock is involved."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils._pytree import tree_map_only

from gradproof.checking.layers.pytorch.running.layouts import write
from gradproof.checking.layers.pytorch.tape.operators import tensors_among
from gradproof.checking.numerics.tensors import Tensors, identical, is_inexact


class Deferred(dist.Work):
    """The collective runs at once, so its peers are not held up, but on copies."""

    def __init__(self, name: str, channel: object, start: Callable[..., Any], args: Any, results: Tensors) -> None:
        super().__init__()
        self._name, self.channel, self._results = name, channel, [x.data for x in results]
        given = tensors_among(args)
        self._copies = copies = {id(x): x.detach().clone() for x in given}
        self._originals = {id(copies[id(x)]): x for x in given}
        self._arriving = [copies[id(x)] for x in results]
        inputs = [(x.detach().clone(), x.data) for x in given if id(x) not in map(id, results)]
        started = start(*tree_map_only(Tensor, lambda x: copies[id(x)], args))
        *values, boxed = started if isinstance(started, tuple) else [started]
        self._work = dist.Work.unbox(boxed)
        self._values = self._as_given(values)
        for x in filter(is_inexact, self._results):
            x.fill_(torch.finfo(x.dtype).max ** 0.5)  # Unlike NaN, this changes when it is scaled.
        for pair in inputs:  # One may be a slice of a result.
            write(*pair)
        self._left = [(x.data, x.detach().clone()) for x in given]
        pending.append(self)

    def returned(self) -> Any:
        """What the operator returns."""
        return (*self._values, self.boxed()) if self._values else self.boxed()

    def _as_given(self, values: Any) -> Any:
        return tree_map_only(Tensor, lambda x: self._originals.get(id(x), x), values)

    def _deliver(self) -> None:
        if self not in pending:
            return
        pending.remove(self)
        if not all(identical(*pair) for pair in self._left):
            raise RuntimeError(f"a tensor of the asynchronous {self._name} is written to before its wait()")
        for pair in zip(self._arriving, self._results, strict=True):
            write(*pair)

    def wait(self, *_: Any, **__: Any) -> bool:
        if self in pending:  # gloo would take a second wait as one for a further message.
            self._work.wait()
            self._deliver()
        return True

    synchronize = block_current_stream = wait  # type: ignore[assignment]

    def is_completed(self) -> bool:
        return self not in pending or (self._work.is_completed() and self.wait())

    def get_future(self) -> Any:
        def delivered(future: Any) -> Any:
            values = future.value()
            self._deliver()
            return self._as_given(values)

        return self._work.get_future().then(delivered)

    def result(self) -> Any:
        return self._as_given(self._work.result())


pending: list[Deferred] = []
"""Until it has delivered, each is kept alive for the C++ code that may hold it."""
