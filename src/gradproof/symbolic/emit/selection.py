"""Which gradients need each step of `backward`, so that a call can skip those that it does not want."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from itertools import groupby
from typing import TypeVar

from .naming import quoted

Step = TypeVar("Step", bound=Hashable)


def needs(results: Mapping[str, Step], reads: Callable[[Step], Iterable[Step]]) -> dict[Step, set[str]]:
    """For each step, the names of the results that are computed from it."""
    found: dict[Step, set[str]] = defaultdict(set)
    for name, result in results.items():
        pending = [result]
        while pending:
            if name not in found[step := pending.pop()]:
                found[step].add(name)
                pending += reads(step)
    return found


def selected(lines: Sequence[tuple[str, set[str] | None]], inputs: Sequence[str], wanted: str) -> Iterator[str]:
    """Each line under a test that one of its inputs is wanted. A comment, which has None, goes with the next line."""
    settled, following = [], set(inputs)
    for line, own in reversed(lines):
        following = following if own is None else own
        settled.append((line, [name for name in inputs if name in following]))
    for names, group in groupby(reversed(settled), key=lambda each: each[1]):
        is_skippable = 0 < len(names) < len(inputs)
        yield from [f"if {is_wanted(names, wanted)}:"] * is_skippable
        yield from ("    " * is_skippable + line for line, _ in group)


def is_wanted(names: Sequence[str], wanted: str) -> str:
    return f"{wanted} & {{{quoted(*names)}}}" if names[1:] else f"{quoted(*names)} in {wanted}"
