"""What the driver and the ranks say to each other, and how it is turned into bytes."""

import inspect
import io
import marshal
import pickle
import sys
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from multiprocessing.connection import Connection
from types import CodeType
from typing import Any, NamedTuple

import cloudpickle
import torch
from torch import Tensor

from gradproof.checking.layers.pytorch.running.layouts import Layout
from gradproof.checking.numerics.precision import Precision
from gradproof.checking.numerics.tensors import Tensors


class Start(NamedTuple):
    """Answered by a `Started`."""

    ranks: int
    store: str
    """The file through which the ranks find each other."""
    timeout: float
    code: bytes
    """The layer, and the function that builds it; one of them is None."""
    arguments: int | None
    """How many a call has, if the placements say so."""
    path: list[str]
    folder: str
    environment: dict[str, str]


class Started(NamedTuple):
    name: str
    signature: inspect.Signature
    parameters: dict[str, list[int]]
    """Of a module, with the shapes that they have on this rank."""


class Setting(NamedTuple):
    """What surrounds a pass in the driver, and so has to on the ranks."""

    autocast: Mapping[str, torch.dtype | None]
    modes: Sequence[type]
    defers: bool
    """Whether an asynchronous collective delivers only when it is waited for."""
    records: bool
    """Whether the formats on the way to each result are wanted."""
    default_dtype: torch.dtype
    matmul_precision: str


class Part(NamedTuple):
    """One rank's part of an argument or a cotangent."""

    values: Tensor
    layout: Layout
    is_cuda: bool
    requires_grad: bool = False
    is_parameter: bool = False
    attributes: bytes = b""


class Forward(NamedTuple):
    """Answered by an `Outputs`."""

    graph: int | None
    """The number under which to keep the graph."""
    frame: bytes
    """The arguments without their tensors."""
    parts: Sequence[Part]
    as_leaves: bool
    seed: int
    setting: Setting


class Outputs(NamedTuple):
    frame: bytes
    tensors: Tensors
    counts: list[int]
    """How many of them each returned value holds."""
    tracked: list[bool]
    written: dict[int, Tensor]
    """By position, the new values of arguments that changed with no word to autograd."""
    declared: list[int]
    """The positions of those that changed with one."""
    is_random: bool
    strangers: list[list[int]]
    """The shapes of the graph's leaves that are not arguments."""
    reached: set[int]
    """The positions of the arguments that are among its leaves."""
    precisions: list[Precision]


class Backward(NamedTuple):
    """Answered by a `Gradients`."""

    graph: int
    cotangents: Sequence[Part | None]
    earlier: dict[int, Tensor]
    """By position, what earlier micro-batches have left."""
    retain: bool
    setting: Setting


class Gradients(NamedTuple):
    tensors: list[Tensor | None]
    written: dict[int, Tensor]
    written_cotangents: dict[int, Tensor]
    adds_itself: bool
    """Whether the pass has a `main_grad`, or sets a `.grad` itself."""
    precisions: list[Precision]


class Raised(NamedTuple):
    """The answer to any request that the rank could not finish."""

    kinds: list[str]
    """The names of the exception's class and of its bases."""
    message: str
    place: str
    trace: str
    is_refusal: bool
    missing_module: str | None


class _Values(pickle.Pickler):
    """torch's own way with a tensor takes ten times as long, and sends all of its storage."""

    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return NotImplemented
        flat = torch.empty(value.shape, dtype=value.dtype, device="cpu").copy_(value.detach()).view(-1)
        return _tensor, (bytearray(flat.view(torch.uint8).numpy()), value.dtype, tuple(value.shape))


def _tensor(memory: bytearray, dtype: torch.dtype, shape: tuple[int, ...]) -> Tensor:
    return torch.frombuffer(memory, dtype=dtype).view(shape) if memory else torch.empty(shape, dtype=dtype)


def send(connection: Connection, message: object) -> None:
    _Values(buffer := io.BytesIO(), pickle.HIGHEST_PROTOCOL).dump(message)
    connection.send_bytes(buffer.getbuffer())


class _Code(cloudpickle.Pickler):  # type: ignore[misc]
    """Also takes lambdas and local classes. Their code keeps the name of its file, for messages."""

    def reducer_override(self, value: Any) -> Any:
        return (marshal.loads, (marshal.dumps(value),)) if type(value) is CodeType else super().reducer_override(value)


def pack(value: object) -> bytes:
    _Code(buffer := io.BytesIO()).dump(value)
    return buffer.getvalue()


class _Emptying(_Code):
    def __init__(self, buffer: io.BytesIO, tensors: Tensors) -> None:
        super().__init__(buffer)
        self.tensors = tensors

    def persistent_id(self, value: object) -> int | None:
        if not isinstance(value, Tensor):
            return None
        self.tensors.append(value)
        return len(self.tensors) - 1


class _Filling(pickle.Unpickler):
    def __init__(self, buffer: io.BytesIO, tensors: Sequence[Tensor]) -> None:
        super().__init__(buffer)
        self.tensors = tensors

    def persistent_load(self, position: int) -> Tensor:
        return self.tensors[position]


def take_apart(values: Sequence[Any]) -> tuple[bytes, Tensors, list[int]]:
    """The values without their tensors, wherever those are nested; the tensors; and how many each value holds."""
    tensors, counts, buffer = Tensors(), list[int](), io.BytesIO()
    for value in values:
        _Emptying(buffer, tensors).dump(value)
        counts.append(len(tensors) - sum(counts))
    return buffer.getvalue(), tensors, counts


def put_together(frame: bytes, tensors: Sequence[Tensor]) -> list[Any]:
    values, buffer = [], io.BytesIO(frame)
    while buffer.tell() < len(frame):
        values.append(_Filling(buffer, tensors).load())
    return values


@contextmanager
def by_value(unimportable: Collection[str]) -> Iterator[None]:
    """Within this, what these modules and any test define is pickled whole, and not by name. To import a test again
    would draw its tensors anew on each rank."""
    with ExitStack() as stack:
        for name in sys.modules.keys() - cloudpickle.list_registry_pickle_by_value():
            is_wanted = name in unimportable or _is_test(name.rpartition(".")[2])
            if is_wanted and getattr(module := sys.modules[name], "__name__", None) == name:
                cloudpickle.register_pickle_by_value(module)
                stack.callback(cloudpickle.unregister_pickle_by_value, module)
        yield


def names_by_value(frame: bytes, unimportable: Collection[str]) -> bool:
    """Whether it may name such a module. To go through all modules for each call would take longer than the call."""
    return any(name.encode() in frame for name in ("test", *unimportable))


def _is_test(module: str) -> bool:
    return module == "conftest" or module.startswith("test_") or module.endswith("_test")
