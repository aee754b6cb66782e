"""Work is counted in steps, so that a slow machine gives the same answer as a fast one."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar


class OutOfSteps(Exception):
    """The innermost budget, or one around it, is spent."""


class Unsupported(Exception):
    """An expression that the algebra has no rule for. The message says which."""


class Budget:
    def __init__(self, steps: int) -> None:
        self.left = steps


_CURRENT: ContextVar[Budget] = ContextVar("budget")


def spend(steps: int) -> None:
    current = _CURRENT.get()
    current.left -= steps
    if current.left < 0:
        raise OutOfSteps


@contextmanager
def budget(steps: int) -> Iterator[Budget]:
    """Allow the block at most `steps`, which also count against the budget around it."""
    outer = _CURRENT.get(None)
    granted = steps if outer is None else min(steps, outer.left)
    inner = Budget(granted)
    token = _CURRENT.set(inner)
    try:
        yield inner
    finally:
        _CURRENT.reset(token)
        if outer is not None:
            outer.left -= granted - inner.left


def steps_left() -> int:
    return _CURRENT.get().left
