"""Checks that have begun, so that a gate can ask how each one ended. Imports only the standard library."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass


@dataclass(eq=False)
class Attempt:
    """One call of `check`, `explore` or `audit`."""

    layer: str
    identity: Hashable
    """The same for the same code, and different for two layers that only share a name."""
    error: BaseException | None = None
    """What it raised, verdicts included."""


under_way: set[Attempt] = set()
"""In any thread."""
current = ContextVar[Attempt | None]("attempt", default=None)
on_error: list[Callable[[Attempt], None]] = []
"""Each is called before an attempt raises."""


@contextmanager
def attempt(layer: str, identity: Hashable = None) -> Iterator[None]:
    __tracebackhide__ = True
    under_way.add(begun := Attempt(layer, identity))
    token = current.set(begun)
    try:
        yield
    except Exception as error:
        begun.error = error
        for listener in on_error:
            listener(begun)
        raise
    finally:
        current.reset(token)
        under_way.discard(begun)
