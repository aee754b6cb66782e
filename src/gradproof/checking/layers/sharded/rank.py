"""What runs on each rank: forward and backward passes on its parts, as a training step takes them."""

import datetime
import inspect
import itertools
import keyword
import os
import pickle
import re
import socket
import sys
import traceback
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from inspect import Parameter
from multiprocessing.connection import Connection
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge

from gradproof.checking.layers.pytorch.running import training
from gradproof.checking.layers.pytorch.running.layouts import NoRoom
from gradproof.checking.layers.pytorch.running.refusals import is_refusal
from gradproof.checking.layers.pytorch.state.isolation import State, autocasting
from gradproof.checking.layers.pytorch.state.reach import Reach
from gradproof.checking.layers.pytorch.state.snapshot import refill, set_versions
from gradproof.checking.layers.pytorch.tape.operators import is_freed, tensors_among
from gradproof.checking.layers.pytorch.tape.record import Recorder
from gradproof.checking.layers.pytorch.values.names import argument_names, name_of
from gradproof.checking.layers.pytorch.values.nests import ATOMS
from gradproof.checking.layers.pytorch.values.subclasses import MAIN_GRAD, give_attributes, is_wrapper, plain
from gradproof.checking.layers.sharded import wire
from gradproof.checking.layers.sharded.collectives import CalledOff, Collective, announce_to, place_among
from gradproof.checking.numerics.precision import DOUBLE, coarsest, precision_of
from gradproof.checking.numerics.tensors import Tensors, dtype_name, identical, is_inexact
from gradproof.errors import UsageError

ELSEWHERE = ("MASTER_ADDR", "MASTER_PORT", "NCCL_COMM_ID", "GLOO_DEVICE_TRANSPORT")
"""Settings of a job that the driver may be part of."""


def serve(rank: int, connection: Connection) -> None:
    """Answer requests until the driver hangs up."""
    worker = Worker(rank, connection)
    with suppress(EOFError, ConnectionError):
        while True:
            request, unused = connection.recv()
            for graph in unused:
                worker.graphs.pop(graph, None)
            try:
                wire.send(connection, getattr(worker, type(request).__name__.lower())(request))
            except Exception as error:
                wire.send(connection, _raised(error))


def _announce(connection: Connection, collective: Collective) -> None:
    wire.send(connection, collective)
    if not connection.recv():
        raise CalledOff


def _raised(error: Exception) -> wire.Raised:
    return wire.Raised(
        [kind.__name__ for kind in type(error).__mro__],
        str(error),
        place_among(reversed(list(traceback.walk_tb(error.__traceback__)))),
        "".join(traceback.format_exception(error)),
        isinstance(error, NoRoom) or is_refusal(error),
        error.name if isinstance(error, ModuleNotFoundError) else None,
    )


class _Formats(Recorder):
    """Follows the casts through collectives too, which write to their arguments."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(issubclass(kind, Tensor) and kind is not Tensor for kind in types):
            return NotImplemented  # A wrapper goes first, and its plain tensors come back here.
        moved = list(filter(is_inexact, tensors_among(args))) if func.namespace == "c10d" else []
        found = coarsest(DOUBLE, *map(self.precision, moved), *(precision_of(x.dtype) for x in moved))
        for x in moved:
            self.lower(x, found)
        return super().__torch_dispatch__(func, types, args, kwargs)


@dataclass
class Graph:
    formats: _Formats | None
    leaves: Tensors
    fed: Tensors
    values: Tensors
    """Of what was fed, when it was last looked at."""
    outputs: Tensors
    held: Sequence[tuple[Tensor, Tensor, bool, int, dict[str, Any]]]
    """Each parameter of a module as the forward pass left it. Other passes put other values there."""


class Worker:
    def __init__(self, rank: int, connection: Connection) -> None:
        self.rank, self.graphs = rank, dict[int, Graph]()
        self._announcing = announce_to(partial(_announce, connection))
        self._versions = itertools.count(1 << 16, 4)  # Parts reuse addresses, and a cache may go by the two.

    def start(self, request: wire.Start) -> wire.Started:
        os.chdir(request.folder)
        sys.path[:] = request.path
        os.environ.clear()
        os.environ.update({name: value for name, value in request.environment.items() if name not in ELSEWHERE})
        self._join(request)
        layer, build = pickle.loads(request.code)
        self.layer = layer = build() if build else layer
        if isinstance(layer, type) and issubclass(layer, torch.autograd.Function):
            self.layer = layer.apply
        if not callable(layer):
            raise UsageError(f"build must return a function or a module, not {layer!r:.60}")
        parameters = dict(layer.named_parameters()) if isinstance(layer, nn.Module) else {}
        for name in (name for name, parameter in parameters.items() if is_wrapper(parameter)):
            kind = type(parameters[name]).__name__
            raise UsageError(f"the parameter {name} is a {kind}; pass a function that makes it from a plain tensor")
        self.parameters = [(x, dict(vars(x))) for x in parameters.values()]
        self.dtypes = [x.dtype for x in parameters.values()]
        self.tied = {id(x): name for name, x in parameters.items() if _is_tied(x)}
        self.state = State(Reach([("self", layer)]), ())
        self.state.tensors = []  # Their hooks are part of the layer, so they stay.
        self.state.isolate(0, [])
        signature = _signature(self.layer, list(parameters), request.arguments)
        return wire.Started(name_of(layer), signature, {name: list(x.shape) for name, x in parameters.items()})

    def _join(self, request: wire.Start) -> None:
        loopback = next(name for _, name in socket.if_nameindex() if name in ("lo", "lo0"))
        os.environ.update(GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=f"={loopback}", NCCL_NET="Socket")
        os.environ.update(dict.fromkeys(("RANK", "LOCAL_RANK"), str(self.rank)))
        os.environ.update(dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(request.ranks)))
        torch.set_num_threads(1)
        with suppress(
            AttributeError, OSError
        ):  # Or gloo's thread, once woken, spins on a lock of the one it displaced.
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
        torch.manual_seed(0)
        if has_gpus := dist.is_nccl_available() and torch.cuda.device_count() >= request.ranks:
            torch.cuda.set_device(self.rank)
        dist.init_process_group(
            "cpu:gloo,cuda:nccl" if has_gpus else "gloo",
            init_method=f"file://{request.store}",  # A TCP store would listen on every interface.
            rank=self.rank,
            world_size=request.ranks,
            timeout=datetime.timedelta(seconds=2 * request.timeout),  # The driver gives up first.
        )

    def forward(self, request: wire.Forward) -> wire.Outputs:
        count, values = len(request.parts) - len(self.parameters), list(map(_values, request.parts))
        pairs = [self._feed(part, x, request.as_leaves) for part, x in zip(request.parts[:count], values, strict=False)]
        for (held, marks), part, x in zip(self.parameters, request.parts[count:], values[count:], strict=True):
            if id(held) in self.tied and (held.dtype, held.device) != (x.dtype, x.device):
                kind = f"{dtype_name(held.dtype)} on {held.device.type}"
                raise UsageError(
                    f"{self.tied[id(held)]} would lose the hooks on its accumulator; it must be {kind}, as built"
                )
            _hold(held, part.layout.copy(x), part.requires_grad, next(self._versions), {})
            give_attributes(held, marks | _attributes(part))
            pairs.append((held, held))
        leaves, fed = [leaf for leaf, _ in pairs], [x for _, x in pairs]
        before = [(x.grad_fn, x._version) for x in fed]
        *args, kwargs = wire.put_together(request.frame, fed)
        self._rewind(request.seed, {x.device for x in values if x.is_cuda}, values[count:])
        formats = _Formats() if request.setting.records else None
        with _within(request.setting, formats), torch.set_grad_enabled(request.graph is not None):
            returned = self.layer(*args, **kwargs)
            frame, outputs, _ = wire.take_apart([returned])
            outputs = list(map(_local, outputs))
        self.state.observe()
        held_now = [(x, x.data, x.requires_grad, x._version, dict(vars(x))) for x, _ in self.parameters]
        graph = Graph(formats, leaves, fed, values, outputs, held_now)
        declared = [
            k
            for k, (x, (node, version)) in enumerate(zip(fed, before, strict=True))
            if (x.grad_fn is not node if node else x._version != version and not x.requires_grad)
        ]
        written = {k: x for k, x in _changed(fed, values).items() if k not in declared}
        if request.graph is not None:
            self.graphs[request.graph] = graph
        reached = {id(x): x for x in training.leaves_among(list(training.nodes_of(outputs)))}
        each = returned.values() if isinstance(returned, dict) else returned
        return wire.Outputs(
            frame,
            [y.to_dense() for y in outputs],
            wire.take_apart(list(each))[2] if isinstance(returned, dict | list | tuple) else [len(outputs)],
            [y.requires_grad for y in outputs],
            written,
            declared,
            self.state.is_random,
            any(MAIN_GRAD in vars(x) for x in fed),
            [list(reached[key].shape) for key in reached.keys() - map(id, leaves)],
            {k for k, leaf in enumerate(leaves) if id(leaf) in reached},
            [formats.precision(y) for y in outputs] if formats else [],
        )

    def backward(self, request: wire.Backward) -> wire.Gradients:
        graph = self.graphs[request.graph] if request.retain else self.graphs.pop(request.graph)
        for held in graph.held:
            _hold(*held)
        given = {k: _values(part) for k, part in enumerate(request.cotangents) if part}
        sent = {k: part.layout.copy(given[k]) for k, part in enumerate(request.cotangents) if part}
        used = [k for k in sent if graph.outputs[k].requires_grad]
        for k, (leaf, fed) in enumerate(zip(graph.leaves, graph.fed, strict=True)):
            leaf.grad = None
            training.zero_grad(leaf, fed)
            if k in request.earlier and MAIN_GRAD in vars(fed):
                vars(fed)[MAIN_GRAD].copy_(request.earlier[k])
        formats = (graph.formats or _Formats()) if request.setting.records else None
        if used:
            with _within(request.setting, formats):
                outputs, seeds = [graph.outputs[k] for k in used], [sent[k] for k in used]
                training.step_backward(outputs, seeds, request.retain, False, graph.leaves)
        gradients, precisions = [], []
        for k, (leaf, fed) in enumerate(zip(graph.leaves, graph.fed, strict=True)):
            if k in request.earlier and MAIN_GRAD in vars(fed):
                vars(fed)[MAIN_GRAD].sub_(request.earlier[k].to(fed.device))
            returned, leaf.grad = leaf.grad, None
            if formats:
                precisions.append(
                    coarsest(DOUBLE, *map(formats.precision, tensors_among(returned, vars(fed).get(MAIN_GRAD))))
                )
            gradients.append(training.accumulated(leaf, fed, returned) if leaf.requires_grad else None)
        written = {k: x for k, x in sent.items() if not identical(x, given[k])}
        return wire.Gradients(gradients, _changed(graph.fed, graph.values), written, precisions)

    def _feed(self, part: wire.Part, values: Tensor, as_leaf: bool) -> tuple[Tensor, Tensor]:
        """The leaf, and what the layer is given. Only a copy of a leaf may be worked on in place."""
        if part.requires_grad and not as_leaf:
            fed = part.layout.copy(leaf := values.detach().requires_grad_())
        else:
            fed = part.layout.copy(values)
            leaf = fed = (nn.Parameter(fed, False) if part.is_parameter else fed).requires_grad_(part.requires_grad)
        set_versions((fed,), (next(self._versions),))
        give_attributes(fed, _attributes(part))
        return leaf, fed

    def _rewind(self, seed: int, gpus: set[torch.device], parameters: Tensors) -> None:
        """All ranks draw the same numbers, as those of one tensor-parallel group do. Buffers follow the parameters."""
        state, pairs = self.state, zip(parameters, self.dtypes, strict=True)
        state.seed, state.draws_outside_torch, state.accelerators = seed, None, set(gpus)
        state.rewind(dtype=next((x.dtype.to_real() for x, dtype in pairs if is_inexact(x) and x.dtype != dtype), None))
        for module in state.modules if gpus else ():
            module._buffers.update({name: x.cuda() for name, x in module._buffers.items() if x is not None})


@contextmanager
def _within(setting: wire.Setting, formats: _Formats | None) -> Iterator[None]:
    torch.set_default_dtype(setting.default_dtype)
    torch.backends.cuda.matmul.fp32_precision = setting.matmul_precision
    with ExitStack() as stack, warnings.catch_warnings(action="ignore"):  # The user did not make these calls.
        for context in (autocasting(setting.autocast), *(mode() for mode in setting.modes), formats or nullcontext()):
            stack.enter_context(context)
        yield


def _signature(layer: Any, parameters: list[str], count: int | None) -> inspect.Signature:
    """Of the layer on whole tensors, with only such defaults as the driver can be sent."""
    found = []
    with suppress(TypeError, ValueError):  # Built-in functions have none.
        found = list(inspect.signature(layer.forward if isinstance(layer, nn.Module) else layer).parameters.values())
    if parameters or not found or found[0].kind is Parameter.VAR_POSITIONAL:
        required = sum(each.default is each.empty and each.kind <= each.POSITIONAL_OR_KEYWORD for each in found)
        names = argument_names(layer, max(required, 1) if count is None else max(count - len(parameters), 0))
        for name in (re.sub(r"\W|^(?=\d)", "_", name) for name in parameters):
            names.append(f"self_{name}" if name in names or keyword.iskeyword(name) else name)
        return inspect.Signature([Parameter(name, Parameter.POSITIONAL_ONLY) for name in names])
    defaults = [each.default if type(each.default) in ATOMS or each.default is each.empty else None for each in found]
    return inspect.Signature(
        [Parameter(each.name, each.kind, default=d) for each, d in zip(found, defaults, strict=True)]
    )


def _is_tied(parameter: Tensor) -> bool:
    """Whether something holds the node that accumulates its gradient, as a trainer that hooks it does. Autograd makes
    a new one for another dtype."""
    if not parameter.requires_grad:
        return False
    notes: Any = get_gradient_edge(parameter).node.metadata  # They last only as long as the node.
    return notes is get_gradient_edge(parameter).node.metadata


def _values(part: wire.Part) -> Tensor:
    return part.values.cuda() if part.is_cuda else part.values


def _attributes(part: wire.Part) -> dict[str, Any]:
    return pickle.loads(part.attributes) if part.attributes else {}


def _hold(held: Tensor, data: Tensor, requires_grad: bool, version: int, attributes: dict[str, Any]) -> None:
    held.grad, held.data = None, data
    set_versions((held.requires_grad_(requires_grad),), (version,))
    refill(vars(held), attributes)


def _local(output: Tensor) -> Tensor:
    """Of a `DTensor`, or of what a functional collective has yet to deliver."""
    local: Tensor = output.to_local() if hasattr(output, "to_local") else output
    return plain(local.clone() if is_wrapper(local) else local)


def _changed(fed: Tensors, values: Tensors) -> dict[int, Tensor]:
    """By position, those that differ from the values, which are brought up to date."""
    if any(map(is_freed, fed)):
        raise UsageError("the layer frees the memory of a tensor that it is given; check it with that turned off")
    changed = {k: x.detach().clone() for k, x in enumerate(fed) if not identical(x.detach(), values[k])}
    values[:] = [changed.get(k, x) for k, x in enumerate(values)]
    return changed
