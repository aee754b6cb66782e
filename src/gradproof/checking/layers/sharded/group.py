"""The ranks as the driver sees them: it asks them all, and gets every answer or the reason why not."""

import builtins
import os
import signal
import sys
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from multiprocessing.connection import Connection, wait
from typing import Any

from gradproof.checking.layers.replicas import Breakdown
from gradproof.checking.layers.sharded import wire
from gradproof.checking.layers.sharded.collectives import CalledOff, Collective, Ledger
from gradproof.checking.layers.sharded.launcher import Launcher
from gradproof.checking.numerics.tensors import Tensors
from gradproof.errors import UsageError

STARTING = 120.0
"""Seconds beyond the timeout that a start may take, since imports are slow."""
GRACE = 2.0
"""Seconds that the others get once a pass has gone wrong on one rank. If they all finish, they need no new start."""
HOLD = 0.05
"""Seconds that an asynchronous collective waits for its other members, who may be waiting for it to start."""
PATIENCE = "if it is only slow, pass a larger timeout="
KEPT_KINDS = ("NotImplementedError", "AssertionError", "ValueError", "TypeError", "IndexError", "RuntimeError")


class Group:
    def __init__(self, launcher: Launcher, ranks: int, timeout: float, code: object, arguments: int | None) -> None:
        self.launcher, self.ranks, self.timeout, self._code, self._arguments = launcher, ranks, timeout, code, arguments
        self.starts = 0
        """A graph that was built before the last start is gone."""
        self.unused: list[int] = []
        """The graphs that the ranks are yet to be told to drop."""
        self._unimportable: set[str] = set()
        self._packed = b""
        self._pids: list[int] = []
        self._connections: list[Connection] = []
        self._resources = ExitStack()
        self._final: Exception | None = None
        """What every further request gets."""

    def start(self) -> list[wire.Started]:
        while True:
            try:
                return self._start()
            except UsageError:
                raise
            except (EOFError, OSError) as error:
                raise UsageError(f"the ranks could not be started: {error!r}") from error
            except Exception as error:
                self.stop()
                missing = getattr(error, "missing_module", None)
                modules = {name for name in sys.modules if f"{name}.".startswith(f"{missing}.")} - self._unimportable
                if not modules:
                    raise UsageError(f"the ranks could not be started: {type(error).__name__}: {error}") from error
                self._unimportable, self._packed = self._unimportable | modules, b""

    def _start(self) -> list[wire.Started]:
        try:
            with wire.by_value(self._unimportable):
                self._packed = self._packed or wire.pack(self._code)
        except Exception as error:
            raise UsageError(f"the layer cannot be sent to the ranks: {error}; make that part in build=") from error
        self.starts += 1
        for rank in range(self.ranks):
            pid, connection = self.launcher.fork(rank)
            self._pids.append(pid)
            self._connections.append(self._resources.enter_context(connection))
        timeout, surroundings = self.timeout + STARTING, (sys.path, os.getcwd(), dict(os.environ))  # noqa: PTH109
        request = wire.Start(
            self.ranks, self.launcher.new_store(), timeout, self._packed, self._arguments, *surroundings
        )
        return self._exchange("start", [request] * self.ranks, timeout)

    def take_apart(self, values: Sequence[Any]) -> tuple[bytes, Tensors, list[int]]:
        try:
            frame, tensors, counts = wire.take_apart(values)
            if wire.names_by_value(frame, self._unimportable):
                with wire.by_value(self._unimportable):
                    return wire.take_apart(values)
        except Exception as error:
            raise UsageError(f"the arguments cannot be sent to the ranks: {error}") from error
        return frame, tensors, counts

    def stop(self) -> list[int]:
        """Gives the exit codes."""
        pids, self._pids, self._connections = self._pids, [], []
        with self._resources, suppress(EOFError, OSError):  # Without a launcher, they end as their connections close.
            return self.launcher.end(pids) if pids else []
        return [0] * len(pids)

    def close(self) -> None:
        self._final = UsageError("the ranks have stopped; use a sharded layer inside its `with` block")
        self.stop()

    def ready(self) -> None:
        """Start the ranks again if a pass left them out of step."""
        if self._final:
            raise self._final.with_traceback(None)
        if not self._pids:
            self.start()

    def ask(self, stage: str, requests: Sequence[object]) -> list[Any]:
        self.ready()
        return self._exchange(stage, requests, self.timeout)

    def _exchange(self, stage: str, requests: Sequence[object], timeout: float) -> list[Any]:
        exchange = _Exchange(self._connections)
        try:
            unused = [self.unused.pop() for _ in range(len(self.unused))]
            exchange.run([(request, unused) for request in requests], timeout)
        except BaseException:  # An interrupt leaves answers on their way.
            self.stop()
            raise
        codes = [] if exchange.is_in_step else self.stop()
        if error := exchange.error(stage, codes, timeout):
            if exchange.is_late and isinstance(error, Breakdown):  # Or each further call would wait as long again.
                self._final, error.is_final = error, True
            raise error
        return [exchange.answers[rank] for rank in range(self.ranks)]


class _Exchange:
    """One request to each rank, and what came of it."""

    def __init__(self, connections: Sequence[Connection]) -> None:
        self.waiting = {connection: rank for rank, connection in enumerate(connections)}
        self.answers: dict[int, Any] = {}
        self.raised: dict[int, wire.Raised] = {}
        self.dead: list[int] = []
        self.ledger, self.is_late = Ledger(), False
        self._held: list[Connection] = []
        """Of the ranks that wait for leave to start a collective."""

    @property
    def _is_hopeless(self) -> bool:
        ledger = self.ledger
        return bool(self.dead or ledger.clash or ledger.misfit or ledger.missed_by([*self.answers, *self.raised]))

    @property
    def _is_stuck(self) -> bool:
        """Whether some rank is beyond recall."""
        return bool(self.dead) or (self._is_hopeless and self.ledger.has_stranded)

    @property
    def is_in_step(self) -> bool:
        return not (self.waiting or self._is_stuck)

    def run(self, messages: Sequence[object], timeout: float) -> None:
        for connection, message in zip(self.waiting, messages, strict=True):
            _tell(connection, message)
        deadline = time.monotonic() + timeout
        while self.waiting:
            # What has been said already is always heard, since it may be the cause of a death.
            left = 0 if self._is_stuck else deadline - time.monotonic()
            ready = wait(list(self.waiting), max(min(left, HOLD) if self._held else left, 0))
            if (left <= 0 and not ready) or left < -GRACE:
                self.is_late = not (self._is_hopeless or self.raised)
                return
            for connection in [each for each in self.waiting if each in ready]:
                self._hear(connection)
            self._release(is_quiet=not ready)
            if self.raised or self._is_hopeless:
                deadline = min(deadline, time.monotonic() + GRACE)

    def _release(self, is_quiet: bool) -> None:
        held = {each: self.waiting[each] for each in self._held if each in self.waiting}
        is_off, are_all_held = self._is_hopeless, len(held) == len(self.waiting)
        free = [each for each, rank in held.items() if is_off or self.ledger.is_due(rank)]
        if not free and (is_quiet or are_all_held):
            free = [each for each, rank in held.items() if self.ledger.start_early(rank)]
        if held and are_all_held and not free:
            self.ledger.note_deadlock(held.values())
            free, is_off = list(held), True
        for connection in free:
            _tell(connection, not is_off)
        self._held = [each for each in held if each not in free]

    def _hear(self, connection: Connection) -> None:
        try:
            message = connection.recv()
        except (EOFError, OSError):
            self.dead.append(self.waiting.pop(connection))
            return
        if isinstance(message, Collective):
            self.ledger.add(self.waiting[connection], message)
            self._held.append(connection)
            return
        rank = self.waiting.pop(connection)
        if not isinstance(message, wire.Raised):
            self.answers[rank] = message
        elif CalledOff.__name__ not in message.kinds:
            self.raised[rank] = message

    def error(self, stage: str, codes: Sequence[int], timeout: float) -> Exception | None:
        ledger, during = self.ledger, "the start" if stage == "start" else f"the {stage} pass"
        if ledger.clash:
            return Breakdown(stage, f"the ranks call different collectives in {during}", ledger.clash)
        if ledger.misfit:
            return _marked(ValueError(ledger.misfit), is_refusal=False)
        if self.dead:
            rank = self.dead[0]
            detail = f"rank {rank} {_ending(codes[rank])}{ledger.after(rank)}"
            return Breakdown(stage, f"rank {rank} dies in {during}", detail)
        if self.raised:  # A crash counts before a refusal.
            return _as_raised(*min(self.raised.items(), key=lambda item: (item[1].is_refusal, item[0])))
        late = sorted(self.waiting.values())
        if missed := ledger.missed_by(self.answers) or ledger.missed_by(late):
            rank, caller, collective = missed
            why = f"has not after {timeout:g} s; {PATIENCE}" if rank in late else f"ends {during} without it"
            detail = f"rank {caller} calls {collective}, but rank {rank} {why}"
            return Breakdown(stage, f"rank {rank} misses a collective in {during}", detail)
        if not late:
            return None
        detail = f"rank {late[0]} is not done after {timeout:g} s{ledger.after(late[0])}; {PATIENCE}"
        return Breakdown(stage, f"rank {late[0]} times out in {during}", detail)


def _tell(connection: Connection, message: object) -> None:
    with suppress(ConnectionError):  # The rank's death shows when its answer is due.
        wire.send(connection, message)


def _ending(code: int) -> str:
    with suppress(ValueError):
        return f"was ended by {signal.Signals(-code).name}"
    return f"exited with status {code}"


def _as_raised(rank: int, raised: wire.Raised) -> Exception:
    """An exception of the same name, with the rank's own traceback as a note."""
    base = getattr(builtins, next((kind for kind in raised.kinds if kind in KEPT_KINDS), "RuntimeError"))
    where = f"on rank {rank}" + f", at {raised.place}" * bool(raised.place)
    error = type(raised.kinds[0], (base,), {"__module__": "builtins"})(f"{where}: {raised.message}".removesuffix(": "))
    error.add_note(raised.trace)
    return _marked(error, is_refusal=raised.is_refusal, missing_module=raised.missing_module)


def _marked(error: Exception, **marks: object) -> Exception:
    vars(error).update(marks)
    return error
