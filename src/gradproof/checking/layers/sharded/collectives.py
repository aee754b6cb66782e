"""Each rank asks before it starts a collective, so one that could never end is known at once, and is called off."""

import sys
import traceback
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable
from functools import partial
from types import FrameType
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torch.distributed.distributed_c10d as c10d

from gradproof.checking.layers.pytorch.tape.operators import by_name, tensors_among
from gradproof.checking.layers.sharded.deferred import Deferred, pending
from gradproof.checking.numerics.tensors import dtype_name

PUBLIC_NAMES = {"allreduce": "all_reduce", "allgather": "all_gather", "alltoall": "all_to_all"}
PEERS = {"send": "dst", "recv": "src"}
UNPAIRED = ("recv_any_source", "monitored_barrier")
"""These do not say whom they wait for."""


class Collective(NamedTuple):
    channel: Hashable
    """The calls of the members on one channel pair up in order."""
    members: tuple[int, ...]
    name: str
    load: str
    """What all members must pass alike."""
    place: str
    blocks: bool
    """Whether its rank would wait for the others anyway."""

    @property
    def form(self) -> tuple[str, str]:
        return "" if self.name in PEERS else self.name, self.load

    def __str__(self) -> str:
        return f"{self.name} at {self.place}" if self.place else self.name


Listener = Callable[[Collective], bool]
"""It returns when the collective may start, and says whether an asynchronous one is to be `Deferred`."""


class CalledOff(Exception):
    """In place of a collective that could not end. It has not started, so the ranks are still in step."""


def announce_to(listener: Listener) -> torch.library.Library:
    """For as long as the result is held. Unlike a dispatch mode, this leaves all other operators alone."""
    library = torch.library.Library("c10d", "IMPL")
    for name in torch._C._dispatch_get_all_op_names():
        if name.startswith("c10d::"):
            operator = getattr(torch.ops.c10d, name.removeprefix("c10d::")).default
            if any(argument.name == "process_group" for argument in operator._schema.arguments):
                library.impl(operator, partial(_announced, listener, operator), "BackendSelect", with_keyset=True)
    return library


def _announced(listener: Listener, operator: Any, keys: Any, *args: Any, **kwargs: Any) -> Any:
    name, given = operator.overloadpacket.__name__.strip("_"), by_name(operator, args, kwargs)
    start = partial(operator.redispatch, keys.remove(torch._C.DispatchKey.BackendSelect), **kwargs)
    defers = listener(collective := _described(name, given))
    if name == "barrier":  # It comes after all collectives, though not after sends and receives.
        for each in [each for each in pending if each.channel == collective.channel]:
            each.wait()
    elif defers and not collective.blocks and name not in UNPAIRED and all(map(_is_plain, tensors_among(args))):
        # The first argument gets the results, on the ranks that get any.
        is_root = "root_rank" in given and collective.members[given["root_rank"]] == dist.get_rank()
        has_results = {"send": False, "broadcast": not is_root, "reduce": is_root}.get(name, True)
        results = tensors_among(args[0]) if has_results else []
        return Deferred(str(collective), collective.channel, start, args, results).returned()
    return start(*args)


def _is_plain(tensor: torch.Tensor) -> bool:
    return tensor.is_cpu and tensor.layout == torch.strided


def _described(name: str, given: dict[str, Any]) -> Collective:
    group = dist.ProcessGroup.unbox(given["process_group"])
    members, channel = tuple(dist.get_process_group_ranks(group)), tuple[Hashable, ...]([group.group_name])
    if name in PEERS:
        pair = (dist.get_rank(), members[given[PEERS[name]]])
        members = pair if name == "send" else pair[::-1]
        channel += (members, given["tag"])
    elif name in UNPAIRED:
        members, channel = (), (name,)
    # Only the root of a gather or a scatter has the long list; and an all-to-all may be uneven by design.
    pick = min if name in ("gather", "scatter") else max
    tensors = pick(filter(None, map(tensors_among, given.values())), key=_entries, default=[])
    is_uneven = name == "alltoall" or given.get("input_split_sizes") or given.get("output_split_sizes")
    is_dense = all(x.layout == torch.strided for x in tensors)
    load = f"{'+'.join(str(x.numel()) for x in tensors)} entries of " * (is_dense and not is_uneven)
    load = load + dtype_name(tensors[0].dtype) if tensors and "barrier" not in name else ""
    stem = name.removesuffix("_base").removesuffix("_coalesced").removesuffix("_into_tensor").removesuffix("_tensor")
    said = PUBLIC_NAMES.get(stem, stem)
    if "reduce_op" in given and (reduction := dist.ReduceOp.RedOpType(given["reduce_op"].op()).name) != "SUM":
        said += f" of the {reduction.lower()}"
    if "root_rank" in given:
        said += f" with the root {members[given['root_rank']]}"
    frames = list(traceback.walk_stack(sys._getframe()))
    is_plain_call = any(frame.f_globals is vars(c10d) and frame.f_code.co_name in PEERS for frame, _ in frames)
    blocks = is_plain_call if name in PEERS else not given.get("async_op", True)
    return Collective(channel, members, said, load, place_among(frames), blocks)


def _entries(tensors: list[torch.Tensor]) -> tuple[int, int]:
    return len(tensors), sum(x.numel() for x in tensors)


def place_among(frames: Iterable[tuple[FrameType, int]]) -> str:
    """The first line that is the user's."""
    for frame, line in frames:
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        if (
            package not in ("torch", "gradproof", "cloudpickle", *sys.stdlib_module_names)
            and frame.f_code.co_filename != "<string>"
        ):
            return f"{frame.f_code.co_filename.rpartition('/')[2]}:{line}"
    return ""


class Ledger:
    """The collectives that the ranks have announced in one pass."""

    def __init__(self) -> None:
        self._calls: dict[Hashable, dict[int, list[Collective]]] = defaultdict(lambda: defaultdict(list))
        self._last: dict[int, Collective] = {}
        self._early: list[tuple[Hashable, int]] = []
        self.clash = ""
        """Where ranks met in different collectives."""
        self.misfit = ""
        """Where they met in one, with different sizes or dtypes."""

    def add(self, rank: int, ours: Collective) -> None:
        calls, self._last[rank] = self._calls[ours.channel], ours
        turn = len(calls[rank])
        calls[rank].append(ours)
        for other in (other for other in ours.members if len(calls[other]) > turn and not (self.clash or self.misfit)):
            (a, first), (b, second) = sorted([(rank, ours), (other, calls[other][turn])], key=lambda pair: pair[0])
            if first.form[0] != second.form[0]:
                self.clash = f"rank {a} calls {first}, where rank {b} calls {second}"
            elif first.load != second.load:
                self.misfit = f"rank {a} calls {first} with {first.load}, and rank {b} with {second.load}"

    def is_due(self, rank: int) -> bool:
        """Whether all members have announced the last collective of this rank."""
        calls = self._calls[(last := self._last[rank]).channel]
        return all(len(calls[member]) >= len(calls[rank]) for member in last.members)

    def start_early(self, rank: int) -> bool:
        """Let its last collective start before it is due, unless that would block."""
        last = self._last[rank]
        if may := not last.blocks or (last.name in PEERS and not self._pairs_all):
            self._early.append((last.channel, len(self._calls[last.channel][rank]) - 1))
        return may

    def note_deadlock(self, ranks: Iterable[int]) -> None:
        calls = "; ".join(f"rank {rank} calls {self._last[rank]}" for rank in sorted(ranks))
        self.clash = f"each waits for another: {calls}"

    @property
    def _pairs_all(self) -> bool:
        return not any((name,) in self._calls for name in UNPAIRED)

    @property
    def has_stranded(self) -> bool:
        """Whether a collective has started that its members have not all announced alike."""
        for channel, turn in self._early:
            made = [calls[turn] for calls in self._calls[channel].values() if len(calls) > turn]
            if len(made) < len(made[0].members) or len({each.form for each in made}) > 1:
                return True
        return False

    def after(self, rank: int) -> str:
        """A clause that says how far it came."""
        return f"; its last collective was {self._last[rank]}" if rank in self._last else ""

    def missed_by(self, ranks: Collection[int]) -> tuple[int, int, Collective] | None:
        """One of these ranks, another that has announced a collective which the first has not, and that collective."""
        for calls in self._calls.values():
            for caller, made in sorted(calls.items()):
                for rank in made[0].members if made and (self._pairs_all or made[0].name not in PEERS) else ():
                    if rank in ranks and len(calls.get(rank, ())) < len(made):
                        return rank, caller, made[len(calls.get(rank, ()))]
        return None
