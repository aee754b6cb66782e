"""Plans that depend on the lengths of axes, for all targets: the order of a contraction, and the parts of a window.

A place says how one axis is read: None for all of it, a number for one entry, or `(start, (step, length), ...)` for the
entries at `start + step * i + ...`, with an axis for each `i`.
"""

import functools
import itertools
import math
from typing import Any


@functools.lru_cache(maxsize=256)
def _pairs(path: str, *shapes: tuple[int, ...]) -> tuple[tuple[int, int, str], ...]:
    """The cheapest order for an einsum. Each step takes two operands out, and puts their result last."""
    inputs, output = path.split("->")
    length = dict(zip(inputs.replace(",", ""), itertools.chain(*shapes), strict=True))

    def best(terms: list[str]) -> tuple[int, tuple[tuple[int, int, str], ...]]:
        options = []
        for i, j in itertools.combinations(range(len(terms)), 2):
            rest, both = [*terms[:i], *terms[i + 1 : j], *terms[j + 1 :]], dict.fromkeys(terms[i] + terms[j])
            kept = "".join(axis for axis in both if axis in "".join([*rest, output])) if rest else output
            # Storing an entry takes as long as tens of multiplications in BLAS.
            cost = math.prod(length[axis] for axis in both) + 32 * math.prod(length[axis] for axis in kept)
            options.append((cost, (i, j, f"{terms[i]},{terms[j]}->{kept}"), [*rest, kept]))
        tried = options if len(terms) <= 5 else [min(options)]
        return min(((cost + (then := best(rest))[0], (step, *then[1])) for cost, step, rest in tried), default=(0, ()))

    return best(inputs.split(","))[1]


def _in_pairs(einsum: Any, path: str, *operands: Any) -> Any:
    pending = list(operands)
    for i, j, step in _pairs(path, *(tuple(each.shape) for each in operands)):
        second, first = pending.pop(j), pending.pop(i)
        pending.append(einsum(step, first, second))
    return pending[0]


@functools.lru_cache(maxsize=256)
def _forwards(shape: Any, places: Any) -> tuple[Any, tuple[int, ...], tuple[int, ...]]:
    """The places as `(start, runs)` with no negative step, the shape of the window, and the axes that this reverses."""
    found, every = [], list[Any]()
    for size, place in zip(shape, places, strict=True):
        start, *runs = (0, (1, size)) if place is None else place if isinstance(place, tuple) else (place,)
        start += sum(step * (length - 1) for step, length in runs if step < 0)
        found.append((start, tuple((abs(step) * (length > 1), length) for step, length in runs)))
        every += runs
    return tuple(found), tuple(n for _, n in every), tuple(n for n, (step, _) in enumerate(every) if step < 0)


def _span(runs: Any) -> int:
    return int(1 + sum(step * (length - 1) for step, length in runs))


def _listed(size: int, start: int, runs: Any) -> list[int] | None:
    """The positions, with -1 for those off the axis, if they lie too far apart for the axis to be padded."""
    if _span(runs) <= 4 * (size + math.prod(length for _, length in runs)):
        return None
    offsets = itertools.product(*([step * i for i in range(length)] for step, length in runs))
    return [at if 0 <= (at := start + sum(each)) < size else -1 for each in offsets]


@functools.lru_cache(maxsize=64)
def _layers(shape: Any, places: Any) -> Any:
    """Pairs of slices, of an array and of a window on it. They cover the window, and none has an entry twice."""

    def along(size: int, start: int, runs: Any) -> Any:
        longest = max((n for n, run in enumerate(runs) if run[0]), key=lambda n: runs[n][1], default=None)
        for at in itertools.product(*(range(1 if n == longest else run[1]) for n, run in enumerate(runs))):
            first = start + sum(step * i for (step, _), i in zip(runs, at, strict=True))
            if longest is None:
                yield from [(first, at)] * (0 <= first < size)
                continue
            step, length = runs[longest]
            low, high = max(-(first // step), 0), min(-((first - size) // step), length)
            if low < high:
                target = slice(first + step * low, first + step * (high - 1) + 1, min(step, size))
                yield target, (*at[:longest], slice(low, high), *at[longest + 1 :])

    layers = itertools.product(*(along(size, *place) for size, place in zip(shape, places, strict=True)))
    return [(tuple(to for to, _ in parts), tuple(each for _, source in parts for each in source)) for parts in layers]
