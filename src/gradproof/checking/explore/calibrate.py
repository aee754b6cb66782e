"""The first draws, which find the ordinary arguments that the layer takes. The others are variations of those."""

import itertools
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import TypeVar

from gradproof.checking.explore.caller import ALIKE, alike
from gradproof.checking.explore.draw import BATCH, Draw
from gradproof.checking.explore.fringe import complaint
from gradproof.checking.explore.segments import FLAT, Segments
from gradproof.checking.explore.sizes import SMALL_SIZES, nearest
from gradproof.checking.explore.sources import (
    DEFINITE,
    RESAMPLED,
    SCALED,
    SHAKEN,
    SYMMETRIC,
    Floats,
    Permutation,
    Source,
)
from gradproof.checking.explore.trials import FAILED, MISMATCH, NOT_FINITE, OUTSIDE, PASSED, Runner, Trial
from gradproof.checking.layers.base import LayerError
from gradproof.checking.layers.pytorch.preparing.against import reference_for
from gradproof.checking.layers.pytorch.preparing.symmetry import is_symmetric, reads_one_triangle
from gradproof.checking.layers.pytorch.state.isolation import isolated
from gradproof.errors import UsageError

BLOCKS = (8, 16, 32, 64, 128)
"""Sizes to start from, for a kernel that refuses small odd ones."""
BATCH_AXES = (1, 2, 0, 3)
MAX_START = 2**21
"""The entries in a tensor, past which no larger block is tried."""
MODEST = 4096
"""A larger example is cut down to this many entries, where its sizes are named."""
MAX_SINGLED_OUT = 6
"""Tensors past this many are varied together, as the parameters of a large module are."""


S = TypeVar("S", bound=Source)


def groups(sources: Sequence[S]) -> list[list[S]]:
    singles, rest = sources[:MAX_SINGLED_OUT], list(sources[MAX_SINGLED_OUT:])
    return [[source] for source in singles] + [rest] * bool(rest)


def find_start(runners: Sequence[Runner]) -> tuple[Runner, Draw]:
    """The first way of calling the layer that it takes, and the draw that it took."""
    if example := runners[0].space.example:
        trial = runners[0].attempt(example, probed=True)
        if trial.outcome == MISMATCH and trial.error:
            raise trial.error
        if trial.result and trial.result.cause == "refused":
            problem = f"{trial.result.layer} cannot be checked with these arguments: its {trial.detail}"
            raise UsageError(problem) from trial.error
        return runners[0], example
    tried: list[tuple[Runner, Trial]] = []
    for block, runner in itertools.product((None, *BLOCKS), runners):
        for draw in _starts(runner, block):
            tried.append((runner, trial := runner.attempt(draw, probed=True)))
            if trial.is_taken and not runner.is_other_layer(trial):
                runner.batch_axes = draw.batch_axes
                return runner, draw
        # Wrong values at every rank are a failure. A coarser dtype must not get the chance to hide it.
        if any(trial.outcome == FAILED for _, trial in tried):
            break
    runner, trial = min(tried, key=lambda pair: (pair[1].outcome != FAILED, pair[1].outcome != NOT_FINITE))
    is_users = trial.outcome == MISMATCH or (trial.outcome == OUTSIDE and runner.space.request.inputs)
    if is_users and trial.error:
        raise UsageError(trial.detail) from trial.error.__cause__
    return runner, trial.draw


def _starts(runner: Runner, block: int | None) -> list[Draw]:
    maker = runner.maker
    draw = replace(maker.ordinary, seed=runner.first_seed)
    if block:
        draw = draw.with_sizes({name: nearest(sizes, block) for name, sizes in maker.axes.items()})
    draws = [replace(draw, batch_axes=count) for count in (BATCH_AXES if BATCH in draw.sizes else (1,))]
    return [each for each in draws if not block or maker.largest(each) <= MAX_START]


def calibrate(runner: Runner, start: Draw) -> tuple[Draw, set[str]]:
    """The base draw, of ordinary values at well-conditioned sizes, and the tensors that must stay like the example."""
    maker, start = runner.maker, replace(start, seed=runner.first_seed)
    if runner.space.example:
        start = replace(start, forms=_flat_batches(runner, start) | _symmetric(runner, start))
        start = cut_down(runner, start.with_sizes(maker.ordinary.sizes), MODEST)
    base, held = start.with_kinds(maker.ordinary.kinds), set[str]()
    if not _takes_any_sign(runner, base, maker.sources):
        base, held = _within_domain(runner, start, base)
    elif runner.space.example and runner.search(base, probed=True).outcome != PASSED:
        # Ordinary values are ill conditioned here, so those of the example may serve better.
        shaken = base.with_kinds({source.name: SHAKEN for source in maker.sources if isinstance(source, Floats)})
        base = shaken if runner.search(shaken, probed=True).outcome == PASSED else base
    return _repeats_allowed(runner, base), held


def _flat_batches(runner: Runner, example: Draw) -> dict[str, str]:
    """Beside a batch of one row, offsets may cut each row or run through all of them.

    If they cut each, two equal rows get equal gradients.
    """
    found = {}
    for source in runner.maker.sources:
        if isinstance(source, Segments) and source.batch:
            doubled = example.with_sizes({source.batch.name: 2})
            glance = runner.caller.truth(doubled) if runner.caller.layer(doubled) else None
            rows = [g for g in glance.gradients.values() if g.shape[:2] == (2, source.example[-1])] if glance else []
            if not rows or not all(alike(*pair) for pair in rows):
                found[source.name] = FLAT
    return found


def _symmetric(runner: Runner, example: Draw) -> dict[str, str]:
    """A symmetric matrix stays so only if one triangle is not read. Otherwise symmetry could hide a transposition."""
    found, against = dict[str, str](), runner.options.against
    with suppress(LayerError), runner.caller.call(example) as call:
        squares = [k for k, slot in enumerate(call.variables) if is_symmetric(call.point[k], slot.tensor, ALIKE)]
        for each in [call, *([] if against is None else [reference_for(call, against)])] if squares else ():
            with isolated(runner.options.seed, each):
                outputs = [y.clone() for y in each.forward().outputs]
                found |= {call.variables[k].name: SYMMETRIC for k in squares if reads_one_triangle(each, k, outputs)}
    signed = replace(example.with_kinds(dict.fromkeys(found, "negative")), forms=found)
    return dict.fromkeys(found, DEFINITE) if found and complaint(runner.caller, signed) else found


def _repeats_allowed(runner: Runner, base: Draw) -> Draw:
    """An index is a permutation only by chance if the layer refuses a longer one, yet takes as many with repeats."""
    maker = runner.maker
    for k, source in enumerate(maker.sources):
        for name, size in base.sizes.items() if isinstance(source, Permutation) else ():
            longer = base.with_sizes({name: nearest(maker.axes[name], 2 * size)})
            if maker.shapes(longer)[k][-1] > source.like.shape[-1] and not runner.search(longer).is_taken:
                repeats = {source.name: RESAMPLED}
                base = base.with_kinds(repeats) if runner.search(longer.with_kinds(repeats)).is_taken else base
    return base


def _takes_any_sign(runner: Runner, draw: Draw, sources: Sequence[Source]) -> bool:
    """A scalar may be positive by chance, so negative values are tried on purpose."""
    negative = draw.with_kinds({source.name: "negative" for source in sources if isinstance(source, Floats)})
    if not runner.search(draw, probed=len(sources) == len(draw.kinds)).is_taken:
        return False
    trial = runner.search(negative)
    return trial.is_taken or trial.outcome == OUTSIDE


def _within_domain(runner: Runner, start: Draw, base: Draw) -> tuple[Draw, set[str]]:
    """Free the tensors one at a time, each as far as the layer lets it."""
    sources, held = runner.maker.sources, set[str]()
    if not runner.space.example:
        floats = [source for source in sources if isinstance(source, Floats)]
        for region in ("positive", "from 0 to 1", "above 1") if floats else ():
            draw = replace(base, regions={source.name: region for source in floats})
            if not runner.search(base).is_taken and runner.search(draw).is_taken:
                return draw, held
        return base, held
    for group in groups(sources):
        freed = start.with_kinds({source.name: base.kinds[source.name] for source in group})
        floats = [source for source in group if isinstance(source, Floats)]
        regions = [{source.name: region} for source in floats for region in source.regions] if len(group) == 1 else []
        for limit in ({}, *regions):
            if _takes_any_sign(runner, draw := replace(freed, regions={**freed.regions, **limit}), group):
                start = draw
                break
        else:
            held |= {source.name for source in group}
            scaled = start.with_kinds({source.name: SCALED for source in floats})
            start = scaled if all(runner.search(scaled.reseeded(k)).is_taken for k in (0, 1)) else start
    return start, held


def cut_down(runner: Runner, draw: Draw, enough: int) -> Draw:
    """Shorten the axes, the longest first, as far as the layer takes them or until the tensors are small enough."""
    maker = runner.maker
    for k, name in enumerate(sorted(draw.sizes, key=lambda name: -draw.sizes[name])):
        for wanted in (min(SMALL_SIZES[k % len(SMALL_SIZES)], 4), *BLOCKS):
            size = nearest(maker.axes[name], wanted)
            if size >= draw.sizes[name] or 0 < maker.largest(draw) <= enough or runner.is_late:
                break
            if runner.search(shorter := draw.with_sizes({name: size})).is_taken:
                draw = shorter
                break
    return draw
