"""Ending a training script after some steps."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any
from unittest import mock

import torch

from gradproof import attempts


class _Enough(BaseException):
    """Not an `Exception`, which a training loop may catch."""


@contextmanager
def stopped_after(steps: int) -> Iterator[None]:
    """The block is left after this many backward passes. Those inside another do not count."""
    depth = taken = 0

    def counting(run: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(run)
        def counted(*args: Any, **kwargs: Any) -> Any:
            nonlocal depth, taken
            depth += 1
            try:
                returned = run(*args, **kwargs)
            finally:
                depth -= 1
            taken += not (depth or attempts.under_way)
            if taken >= steps and not depth:
                raise _Enough
            return returned

        return counted

    # Both `backward` and `grad` end here, however the script has imported them.
    name = "_engine_run_backward"
    with suppress(_Enough), mock.patch.object(torch.autograd, name, counting(getattr(torch.autograd, name))):
        yield
