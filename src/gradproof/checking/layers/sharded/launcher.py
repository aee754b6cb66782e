"""One process that has imported torch, and forks the ranks. So they start at once, and none outlives the driver."""

import gc
import importlib
import itertools
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection, Pipe
from typing import ClassVar

from gradproof.checking.layers.sharded import rank

PRELOADED = ("torch.distributed.tensor", "torch.fx.experimental.symbolic_shapes", "gradproof.checking.probes")
"""Or each rank would import them: with the user's code, in its first backward pass, and under the first probe."""
PROGRAM = f"import sys, {__name__} as launcher; launcher.serve(int(sys.argv[1]), sys.argv[2])"


class Launcher:
    """The driver's side of it."""

    _running: ClassVar["Launcher | None"] = None

    def __init__(self) -> None:
        self._connection, theirs = Pipe()
        self._users, self._folder, self._stores = 0, tempfile.mkdtemp(prefix="gradproof"), itertools.count()
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "OMP_NUM_THREADS": "1"}
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-u", "-c", PROGRAM, str(theirs.fileno()), self._folder],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env=environment,
                start_new_session=True,  # An interrupt is for the driver, which then ends the rest.
            )

    @classmethod
    @contextmanager
    def shared(cls) -> Iterator["Launcher"]:
        """Blocks that are open at once use one. It ends with the last of them."""
        if cls._running is None or cls._running._process.poll() is not None:
            cls._running = cls()
        launcher = cls._running
        launcher._users += 1
        try:
            yield launcher
        finally:
            launcher._users -= 1
            if not launcher._users:
                launcher._close()

    def new_store(self) -> str:
        return f"{self._folder}/{next(self._stores)}"

    def fork(self, number: int) -> tuple[int, Connection]:
        """The process id of a new rank, and the way to it."""
        ours, theirs = Pipe()
        with theirs, _as_socket(self._connection) as channel:
            self._connection.send(("fork", number))
            socket.send_fds(channel, [b"."], [theirs.fileno()])
        return self._connection.recv(), ours

    def end(self, pids: list[int]) -> list[int]:
        """Kill these ranks, and give the exit code of each."""
        self._connection.send(("end", pids))
        return list(self._connection.recv())

    def _close(self) -> None:
        with self._connection, suppress(OSError):
            self._connection.send(("close", None))  # A child of the driver may hold the connection open.
        self._process.wait()
        shutil.rmtree(self._folder, ignore_errors=True)


def _as_socket(connection: Connection) -> socket.socket:
    return socket.socket(fileno=os.dup(connection.fileno()))


def serve(descriptor: int, folder: str) -> None:
    for name in PRELOADED:
        importlib.import_module(name)
    gc.freeze()  # A collection in a rank would copy every page.
    driver, ranks = Connection(descriptor), set[int]()
    with suppress(EOFError, OSError):
        while (request := driver.recv())[0] != "close":
            if request[0] == "fork":
                ranks.add(pid := _fork(driver, request[1]))
                driver.send(pid)
            else:
                ranks -= set(request[1])
                driver.send(_end(request[1]))
    _end(list(ranks))
    shutil.rmtree(folder, ignore_errors=True)  # The driver may have been killed.
    os._exit(0)  # Unloading torch would keep the driver waiting.


def _fork(driver: Connection, number: int) -> int:
    with _as_socket(driver) as channel:
        connection = Connection(socket.recv_fds(channel, 1, 1)[1][0])
    with connection:
        if pid := os.fork():
            os.setpgid(pid, pid)  # What it starts ends with it.
            return pid
        try:
            driver.close()
            os.set_inheritable(connection.fileno(), False)
            rank.serve(number, connection)
        except SystemExit as leaving:
            os._exit(leaving.code if isinstance(leaving.code, int) else 1)
        except BaseException:
            traceback.print_exc()
        os._exit(1)


def _end(pids: list[int]) -> list[int]:
    for pid in pids:
        with suppress(ProcessLookupError, PermissionError):  # Some systems refuse a signal to the dead.
            os.killpg(pid, signal.SIGKILL)
    return [os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) for pid in pids]
