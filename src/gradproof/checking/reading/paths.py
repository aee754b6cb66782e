"""Following both sides of every test on a size, until each size that the forward pass accepts is on some path."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from gradproof.checking.layers.base import LayerError
from gradproof.checking.layers.pytorch.state.isolation import isolated
from gradproof.checking.layers.pytorch.tracing.frames import place_of
from gradproof.checking.reading.signature import Signature
from gradproof.symbolic.reading.program import Program, Unreadable
from gradproof.symbolic.reading.sizes import Region, Sizes, as_test, opposite, size_test

MAX_RUNS = 64
MAX_TURNS = 3
"""A line that sends one size after another along a new path is a loop, or has fixed the size as a number."""


class Path(NamedTuple):
    region: Region
    programs: Sequence[Program] = ()
    obstacle: str = ""
    """Why there can be no proof for these sizes."""


class _Pending(NamedTuple):
    region: Region
    turns: tuple[str, ...] = ()
    """The lines at which the way here left a path that the forward pass accepts."""


def paths(
    signature: Signature, start: Sequence[Region], run: Callable[[Region, Sizes], Sequence[Program]]
) -> Iterator[Path]:
    """`run` traces the layer, and then any reference."""
    pending, runs = deque(map(_Pending, start)), 0
    while pending:
        region, turns = pending.popleft()
        if (sizes := region.example()) is None:
            if not region.is_empty():
                yield Path(region, obstacle="no sizes were found there to trace it at")
        elif one := next((name for name, size in sizes.items() if size == 1), None):
            # Only a length that is the number 1 broadcasts.
            pending += [_Pending(each, turns) for test in ("==", ">") for each in region.given(size_test(one, test, 1))]
        elif turns and turns.count(turns[-1]) >= MAX_TURNS:
            yield Path(region, obstacle=f"the code loops over a size, or fixes it as a number, at {turns[-1]}")
        elif (runs := runs + 1) > MAX_RUNS:
            yield Path(region, obstacle=f"the code takes over {MAX_RUNS} paths")
            return
        else:
            raised = _raised(signature, region, sizes)
            refusal = place_of(raised.error) if raised and raised.stage == "forward" else None
            programs = run(region, sizes)
            error = next((each.error for each in programs if each.error), None)
            is_refused = bool(error and error.is_raised and error.place == refusal and not programs[0].outputs)
            try:
                if tie := next((each for program in programs for each in signature.ties(program)), None):
                    left = (_Pending(region, turns), *pending)
                    pending = deque(each._replace(region=part) for each in left for part in each.region.given(tie))
                    continue
                taken, others = _branches(region, programs[:1] if is_refused else programs)
            except Unreadable as unreadable:
                yield Path(region, obstacle=str(unreadable))
                continue
            pending += [_Pending(each, turns if is_refused or not place else (*turns, place)) for each, place in others]
            if taken and is_refused:
                pending += [_Pending(each, turns) for each in _broadcasts(signature, taken)]
            elif taken:
                # Tensors without values are not held to all of torch's rules.
                yield Path(taken, programs, str(error or (_described(raised) if raised and refusal is None else "")))


def _described(raised: LayerError) -> Unreadable:
    return Unreadable(f"the backward pass raises {type(raised.error).__name__}", place_of(raised.error))


def _raised(signature: Signature, region: Region, sizes: Sizes) -> LayerError | None:
    """By the real layer at these sizes."""
    call = signature.resized(region, sizes)
    with isolated(0, call):
        try:
            run = call.forward()
            signature.call.state.draws_outside_torch = call.state.draws_outside_torch
            run.backward(run.outputs)
        except LayerError as error:
            return error
    return None


def _branches(region: Region, programs: Sequence[Program]) -> tuple[Region | None, list[tuple[Region, str]]]:
    """The sizes that take this path, and those that leave it, with where. None if it has to be traced again."""
    others: list[tuple[Region, str]] = []
    for program in programs:
        for guard, place, _ in program.guards:
            test = as_test(guard, program.symbols)
            others += [(each, place or "an unknown line") for each in region.given(opposite(test))]
            parts = region.given(test)
            if [each.names for each in parts] != [region.names]:
                return None, others + [(each, "") for each in parts]
            (region,) = parts
    return region, others


def _broadcasts(signature: Signature, refused: Region) -> list[Region]:
    """Two sizes that must be equal may also differ if one is 1. That counts where the user named both."""
    names = [name for test in refused.tests[-1:] for name in refused.sizes_in(test)]
    is_named = len(names) == 2 and set(names) <= set(signature.named)
    return [each for name in names if is_named for each in refused.given(size_test(name, "==", 1))]
