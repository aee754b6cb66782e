"""Which exceptions a test expected. No hook tells, so the `raises` and `assertRaises` that are open get asked."""

import gc
import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import pytest


def leaves(error: BaseException | None) -> Iterator[BaseException]:
    if isinstance(error, BaseExceptionGroup):
        for inner in error.exceptions:
            yield from leaves(inner)
    elif error is not None:
        yield error


class Expectations:
    def __init__(self) -> None:
        self._contexts: dict[int, Any] = {}
        self._barren: set[tuple[Any, ...]] = set()
        """The call stacks under which nothing was open. A search takes milliseconds, and a test may need hundreds."""

    def look(self) -> None:
        """To be called just before something is raised."""
        frame, stack = sys._getframe(1), []
        while frame.f_back and (frame := frame.f_back):
            stack.append((frame.f_code, frame.f_lasti))
        if (key := tuple(stack)) in self._barren:
            return
        kinds: tuple[type, ...] = (pytest.RaisesExc, pytest.RaisesGroup)
        if unittest := sys.modules.get("unittest"):
            kinds += (type(unittest.TestCase().assertRaises(Exception)),)
        found = {id(each): each for each in gc.get_referrers(*kinds) if type(each) in kinds}
        self._contexts |= found
        if not found:
            self._barren.add(key)

    def met(self) -> list[BaseException]:
        """What they have met. They are then forgotten."""
        found: list[BaseException] = []
        for context in self._contexts.values():
            with suppress(AttributeError, AssertionError):  # It has met nothing.
                found += leaves(context.excinfo.value if hasattr(context, "excinfo") else context.exception)
        self._contexts, self._barren = {}, set()
        return found
