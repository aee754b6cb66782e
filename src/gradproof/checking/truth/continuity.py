"""Whether the gradient at the given point is one that the gradients around it allow."""

import itertools
from dataclasses import replace

import torch
from torch import Tensor

from gradproof.checking.bench import HALF_STEPS, Bench, Itself
from gradproof.checking.call import Call
from gradproof.checking.compare import Comparison
from gradproof.checking.evidence import Reading
from gradproof.checking.tensors import Cotangents, Tensors, dot, finite, wide

STEEP = 1.2
HALVINGS, QUARTERINGS = 12, 24
"""The approach to the point: down to one unit of rounding, and on from there for entries that are zero."""


def impossible_at_the_point(bench: Bench) -> dict[int, Reading]:
    """The failures, by variable."""
    failures, is_smooth = _judge(bench, bench.cotangents, bench.gradients)
    if failures or is_smooth:
        return failures
    # Under a cotangent of one sign, wrong shares at many ties add up.
    cotangents = bench.as_cotangents([bench.draws.signed(y).abs() for y in bench.outputs])
    return _judge(bench, cotangents, [g.clone() for g in bench.backward(cotangents)])[0]


def _judge(
    bench: Bench, cotangents: Cotangents, claimed: Tensors, only: int | None = None
) -> tuple[dict[int, Reading], bool]:
    itself = Itself(bench, Call.gradients, cotangents, only)
    moves = [bench.draws.signed(x) for x in bench.call.point]
    sides = [found for sign in (1, -1) if (found := itself.nearby([sign * move for move in moves]))]
    if not sides:
        return {}, True
    between = [torch.stack(values).nanmean(0) for values in zip(*sides, strict=True)]
    comparisons = bench.compare_with_itself(claimed, between, Call.gradients, cotangents, only)
    failures = {}
    for index, comparison in enumerate(comparisons):
        if comparison.agrees or only not in (None, index):
            continue
        # Another variable may be a label that the layer tests for equality, so that any move changes everything.
        if only is None and len(claimed) > 1 and comparison.whole and not _judge(bench, cotangents, claimed, index)[0]:
            continue
        if comparison.whole and (_is_by_gates(itself, index, comparison) or _is_a_limit(itself, index, comparison)):
            continue
        reading = bench.wrong(comparison, "gradient", index, cotangents)
        if comparison.whole:
            detail = f"{reading.finding.detail}, the nearest that the gradients around this point allow"
            reading = replace(reading, finding=replace(reading.finding, detail=detail))
        failures[index] = reading
    return failures, not any(comparison.bracket for comparison in comparisons)


def _is_by_gates(itself: Itself, index: int, comparison: Comparison) -> bool:
    """Whether the wrong entries are what the chain rule gives where several kinks coincide.

    A row of zeros puts every ReLU after it on its kink. Each neighbour opens some of these gates, yet closing all
    of them or opening all is a valid choice for each operator. An entry that feeds one output has just one gate.
    """
    bench, bracket = itself.bench, comparison.bracket
    wrong = ~(comparison.error.abs() <= comparison.allowance)
    if bracket is None or not wrong.any():
        return False
    both = bracket.low + bracket.high
    low, high = torch.minimum(bracket.low, both).clamp(max=0), torch.maximum(bracket.high, both).clamp(min=0)
    inside = (comparison.claimed - comparison.claimed.clamp(low, high)).abs() <= comparison.allowance
    if not (inside & bracket.jumps(4 * comparison.allowance))[wrong].all():
        return False
    if all(y.shape != wrong.shape for y in bench.outputs):
        return True
    steps, fed = [unit.new_zeros(unit.shape) for unit in itself.units], 0
    for sign in (1, -1):
        steps[index].view(-1)[int(wrong.reshape(-1).int().argmax())] = sign * HALF_STEPS
        moved = Itself(bench, Call.values).at(steps, ()) or []
        fed = max(fed, sum(int((a != wide(b)).sum()) for a, b in zip(moved, bench.outputs, strict=False)))
    return fed > 1


def _is_a_limit(itself: Itself, index: int, comparison: Comparison) -> bool:
    """Whether the gradient tends to the claim at each wrong entry, on a scale finer than that of the neighbours.

    So it does beside a pole, for x^1.5 at 0, and for x / max(|x|, 1e-12) at 0. A claim that is reached in one jump
    needs the forward pass to bear it out.
    """
    open_entries = ~(comparison.error.abs() <= comparison.allowance)
    shrinks = [2.0**-k for k in range(HALVINGS)] + [2.0**-HALVINGS / 4**k for k in range(QUARTERINGS)]
    for sign in (0, 1, -1):
        draws = [itself.draws.signed(x) for x in itself.point]
        ray = [draw.abs() * sign if sign else draw for draw in draws]
        approach = (found[index] for shrink in shrinks if (found := itself.nearby([shrink * move for move in ray])))
        before = torch.zeros_like(open_entries)
        for further, nearer in itertools.pairwise(approach):
            now = _nears(further, nearer, comparison.claimed)
            open_entries &= ~(before & now)
            before = now
        if not open_entries.any():
            return True
    return any(_is_borne_out(itself, index, comparison, open_entries, shrink) for shrink in shrinks)


def _is_borne_out(itself: Itself, index: int, comparison: Comparison, entries: Tensor, shrink: float) -> bool:
    """Whether the output moves as claimed on both sides, for a step this small in these entries alone."""
    bench, outputs = itself.bench, Itself(itself.bench, Call.values)
    steps = [torch.zeros_like(unit) for unit in itself.units]
    for sign in (1, -1):
        steps[index] = sign * shrink * HALF_STEPS * comparison.claimed.sign() * entries
        if (moved := outputs.at(steps, ())) is None:
            return False
        triples = zip(itself.seeds, moved, bench.outputs, strict=True)
        observed = sum(dot(wide(v), finite(after - wide(before))) for v, after, before in triples if v is not None)
        predicted = dot(comparison.claimed, steps[index] * itself.units[index])
        if not abs(observed - predicted) < abs(predicted) / 16:
            return False
    return True


def _nears(further: Tensor, nearer: Tensor, claimed: Tensor) -> Tensor:
    closes = STEEP * (nearer - claimed).abs() < (further - claimed).abs()
    climbs = (nearer.abs() > STEEP * further.abs()) & (claimed.abs() >= nearer.abs() / STEEP)
    return closes | climbs
