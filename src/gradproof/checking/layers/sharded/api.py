"""`sharded`: start the ranks, and end them."""

import os
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from typing import Any

import torch.distributed as dist
from torch import nn

from gradproof.checking.layers.sharded.group import Group
from gradproof.checking.layers.sharded.launcher import Launcher
from gradproof.checking.layers.sharded.local import has_hooks
from gradproof.checking.layers.sharded.placements import Placements, validated
from gradproof.checking.layers.sharded.whole import Whole
from gradproof.errors import UsageError

MOST_RANKS = 8


@contextmanager
def sharded(
    layer: Callable[..., Any] | None = None,
    /,
    *,
    inputs: Placements,
    outputs: Placements,
    ranks: int = 2,
    grads: Placements = None,
    build: Callable[[], Callable[..., Any]] | None = None,
    timeout: float = 60.0,
) -> Iterator[Whole]:
    """Run a layer on local `torch.distributed` ranks, and give it as an ordinary layer on whole tensors.

    `inputs`, `outputs` and `grads` are placements: `Shard(d)`, `Replicate()` or `Partial()`, one for all or a list.
    A gradient is by default sharded as its argument is, and otherwise whole on every rank. In place of `layer`, `build`
    makes it on each rank, once the process group is up. A module's parameters are passed after its arguments.
    `timeout` is the most seconds that one pass may take.
    """
    if (layer is None) == (build is None):
        raise UsageError("sharded takes either a layer, or build= with a function that makes it on each rank")
    source = build if layer is None else layer
    if not callable(source) or (isinstance(layer, type) and issubclass(layer, nn.Module)):
        raise UsageError(f"the layer must be a function or a module instance, and build a function, not {source!r:.60}")
    if isinstance(layer, nn.Module) and any(map(has_hooks, layer.parameters())):
        raise UsageError("hooks on parameters cannot be sent to the ranks; make the module there, with build=")
    if type(ranks) is not int or not 1 <= ranks <= MOST_RANKS:
        raise UsageError(f"ranks must be an integer from 1 to {MOST_RANKS}, not {ranks!r}")
    if type(timeout) not in (int, float) or not 0 < timeout < 1e6:
        raise UsageError(f"timeout must be a positive number of seconds, not {timeout!r}")
    if not (hasattr(os, "fork") and dist.is_gloo_available()):
        raise UsageError("sharded needs Linux or macOS, and a build of torch with gloo")
    inputs, outputs, grads = map(validated, ("inputs", "outputs", "grads"), (inputs, outputs, grads))
    arguments = len(inputs) if isinstance(inputs, list) else None
    with Launcher.shared() as launcher, closing(Group(launcher, ranks, timeout, (layer, build), arguments)) as group:
        yield Whole(group, source, inputs, outputs, grads)
