"""Ending a training script after some steps."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch

from gradproof import attempts

_ENGINE = "_engine_run_backward"
"""Both `backward` and `grad` end there, however a script has imported them."""


class Enough(SystemExit):
    """A training loop does not catch this, and a thread ends of it in silence."""


@contextmanager
def stopping_after(steps: int) -> Iterator[None]:
    """Raises `Enough` after this many backward passes. Those inside another, or that build a graph, do not count."""
    run, depth, taken = getattr(torch.autograd, _ENGINE), 0, 0

    @functools.wraps(run)
    def counted(outputs: Any, seeds: Any, retain: bool, create: bool, *args: Any, **kwargs: Any) -> Any:
        nonlocal depth, taken
        depth += 1
        try:
            returned = run(outputs, seeds, retain, create, *args, **kwargs)
        finally:
            depth -= 1
        if not (depth or create or attempts.under_way) and (taken := taken + 1) >= steps:
            raise Enough
        return returned

    with mock.patch.object(torch.autograd, _ENGINE, counted):
        yield
