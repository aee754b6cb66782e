"""Ranks that raise, die or hang; what they listen on; and bad input."""

import os
import signal
import subprocess
import sys
import threading
import time
from functools import partial
from pathlib import Path
from types import ModuleType

import pytest
import torch
import torch.distributed as dist
from torch import nn, randn
from torch.distributed.tensor import Partial, Replicate, Shard

import gradproof as gp
from examples.sharded.collectives import paired, summed

ROWS = {"inputs": Shard(0), "outputs": Shard(0)}


def pids(whole):
    return whole(torch.zeros(2), "pid").tolist()


def is_alive(pid):
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    return True


def layer(x, trouble=None, stage="backward"):
    if trouble == "pid":
        return torch.tensor([os.getpid()])

    def troubled(x):
        if dist.get_rank() == 1 and trouble:
            TROUBLES[trouble]()
        return x + 0 * summed(x.sum())

    return (paired(troubled, torch.clone) if stage == "forward" else paired(torch.clone, troubled))(x)


TROUBLES = {
    "raises": lambda: 1 / 0,
    "killed": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "exits": lambda: os._exit(7),
    "barrier": dist.barrier,
    "longer": lambda: summed(torch.zeros(2)),
    "receives": lambda: (summed(torch.zeros(())), dist.recv(torch.zeros(1), 0)),
    "maximum": lambda: summed(torch.zeros(()), dist.ReduceOp.MAX),
    "sends": lambda: dist.send(torch.zeros(1), 0),
    "sleeps": lambda: time.sleep(600),
}


@pytest.mark.parametrize(
    ("trouble", "stage", "error", "message"),
    [
        ("raises", "forward", gp.UsageError, r"ZeroDivisionError: on rank 1, at test_processes.py:\d+: division"),
        ("raises", "backward", gp.GradientError, "backward raised ZeroDivisionError: on rank 1"),
        ("killed", "forward", gp.GradientError, "rank 1 dies in the forward pass.*\n.*SIGKILL"),
        ("exits", "backward", gp.GradientError, "rank 1 exited with status 7"),
        (
            "barrier",
            "forward",
            gp.GradientError,
            r"rank 0 calls all_reduce at collectives.py:\d+, where rank 1 calls barrier",
        ),
        ("maximum", "forward", gp.GradientError, "where rank 1 calls all_reduce of the max"),
        (
            "sends",
            "backward",
            gp.GradientError,
            "each waits for another: rank 0 calls all_reduce .*; rank 1 calls send",
        ),
        ("longer", "backward", gp.GradientError, "with 1 entries of float32, and rank 1 with 2 entries"),
        (
            "receives",
            "backward",
            gp.GradientError,
            "rank 1 calls recv at .*, but rank 0 ends the backward pass without it",
        ),
    ],
)
def test_trouble_on_one_rank_is_named_and_the_next_call_works(trouble, stage, error, message):
    with gp.sharded(layer, **ROWS) as whole:
        first, x = pids(whole), randn(4, requires_grad=True)
        earlier = whole(x)
        with pytest.raises(error, match=message):
            gp.check(whole, randn(4), trouble, stage)
        assert list(map(is_alive, first)) == [trouble not in ("killed", "exits")] * 2
        assert torch.autograd.grad(earlier.sum(), x)[0].tolist() == [1] * 4
        second = pids(whole)
    assert not any(map(is_alive, second))


def test_ranks_that_name_different_roots():
    spread = paired(torch.clone, lambda dy: (dist.broadcast(dy.clone(), dist.get_rank()), dy)[1])
    with gp.sharded(spread, **ROWS) as whole, pytest.raises(gp.GradientError, match="broadcast with the root 1"):
        gp.check(whole, randn(4))


def test_ranks_that_pass_messages_round_a_ring():
    def shifted(step, x):
        rank, received = dist.get_rank(), torch.empty(x.shape, dtype=x.dtype)
        for work in (dist.isend(x.contiguous(), (rank + step) % 3), dist.irecv(received, (rank - step) % 3)):
            work.wait()
        return received

    def ring(x, back):
        return paired(partial(shifted, 1), partial(shifted, back))(x)

    options = {"against": lambda x: x.roll(2), "probes": []}
    with gp.sharded(ring, ranks=3, **ROWS) as whole:
        with pytest.raises(gp.UsageError, match=r"calls (send|recv) at .* with 1 entries"):
            gp.check(whole, randn(5), -1, **options)
        assert gp.check(whole, randn(6), -1, **options).passed
        with pytest.raises(gp.GradientError, match="dx is wrong"):
            gp.check(whole, randn(6), 1, **options)


def test_a_rank_that_hangs_times_out_once():
    with gp.sharded(layer, timeout=3, **ROWS) as whole:
        started = pids(whole)
        with pytest.raises(
            gp.GradientError, match=r"rank 0 calls all_reduce .* rank 1 has not after 3 s.*\n.*reproduce"
        ):
            gp.explore(whole, randn(4), "sleeps", shapes="N")
        assert not any(map(is_alive, started))


def test_a_collective_that_is_missed_only_at_other_values_fails():
    x = randn(4)

    def choosy(part):
        if dist.get_rank() == 0 or torch.equal(part, x[2:].to(part.dtype)):
            dist.barrier()
        return part.tanh()

    with gp.sharded(choosy, **ROWS) as whole, pytest.raises(gp.GradientError, match="rank 1 misses a collective"):
        gp.check(whole, x)


def test_the_ranks_start_once_and_end_with_the_block():
    with pytest.raises(KeyError), gp.sharded(layer, **ROWS) as whole:
        started = pids(whole)
        gp.check(whole, randn(4), probes=["backward_twice"])
        with pytest.raises(gp.UsageError, match="on rank 0"):
            gp.check(whole, randn(4), None, None, "one too many")
        assert pids(whole) == started
        raise KeyError
    assert not any(map(is_alive, started))
    with pytest.raises(gp.UsageError, match="inside its `with` block"):
        whole(randn(4))


KILLED = """
import os, signal, sys, time, torch, gradproof as gp
from torch.distributed.tensor import Replicate

def layer(x, driver=os.getpid()):
    if torch.distributed.get_rank() == 0:
        os.kill(driver, signal.SIGKILL)
    time.sleep(600)

with gp.sharded(layer, inputs=Replicate(), outputs=Replicate()) as whole:
    whole(torch.ones(1))
"""


def test_nothing_outlives_a_script_that_is_killed(tmp_path):
    """Its output ends only once every process that it started has let go of it."""
    environment = os.environ | {"TMPDIR": str(tmp_path)}
    done = subprocess.run([sys.executable, "-c", KILLED], capture_output=True, env=environment, timeout=120)
    assert done.returncode == -signal.SIGKILL, done.stderr
    assert not list(tmp_path.glob("gradproof*"))


def test_a_module_that_the_ranks_cannot_import(monkeypatch):
    monkeypatch.setitem(sys.modules, "nowhere", module := ModuleType("nowhere"))
    exec("class Scale: by = 2\ndef scaled(x, scale): return x * scale.by", vars(module))
    with gp.sharded(module.scaled, **ROWS) as whole:
        assert whole(torch.ones(2), module.Scale()).tolist() == [2, 2]


@pytest.mark.skipif(not Path("/proc/net/tcp").exists(), reason="it reads /proc")
def test_the_ranks_use_the_loopback_interface_alone(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "no-such-interface")
    with gp.sharded(layer, **ROWS) as whole:
        whole(randn(4), None, "forward")
        held = {str(path.readlink()) for pid in pids(whole) for path in Path(f"/proc/{pid}/fd").iterdir()}
        tables = [
            path.read_text() for name in ("tcp", "tcp6", "udp", "udp6") if (path := Path("/proc/net", name)).exists()
        ]
    rows = [row for table in tables for row in map(str.split, table.splitlines()[1:]) if f"socket:[{row[9]}]" in held]
    assert rows and {row[1].partition(":")[0] for row in rows} <= {"0100007F", "0" * 24 + "01000000"}


@pytest.mark.parametrize(
    ("given", "options", "message"),
    [
        (None, {}, "either a layer, or build="),
        (nn.Linear, {}, "a module instance"),
        (torch.tanh, {"ranks": 0}, "ranks must be"),
        (torch.tanh, {"timeout": -1}, "timeout must be"),
        (torch.tanh, {"inputs": [Shard]}, "inputs takes Shard"),
        (torch.tanh, {"outputs": Partial("max")}, "not of max"),
        (lambda x, lock=threading.Lock(): x, {}, "cannot be sent to the ranks"),  # noqa: B008
        (None, {"build": lambda: [][0]}, "could not be started: IndexError: on rank 0"),
        (torch.tanh, {"inputs": [Shard(0), Replicate()]}, "inputs lists 2 placements, but the call has 1"),
        (torch.tanh, {"inputs": Shard(1)}, r"x\[5\] has no axis 1"),
        (torch.tanh, {"grads": Partial()}, "its gradient cannot be Partial"),
        (torch.tanh, {"outputs": Partial()}, r"\[3\] on rank 0 and \[2\] on rank 1"),
    ],
)
def test_bad_input(given, options, message):
    with pytest.raises(gp.UsageError, match=message), gp.sharded(given, **ROWS | options) as whole:
        gp.check(whole, randn(5))


def test_higher_orders_are_refused():
    with gp.sharded(torch.tanh, **ROWS) as whole:
        for option in ({"order": 2}, {"jvp": True}, {"batched": True}):
            with pytest.raises(gp.UsageError, match="leave out"):
                gp.check(whole, randn(5), probes=[], **option)
