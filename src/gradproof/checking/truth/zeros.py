"""A claim of zero, where many entries are reduced to few outputs.

Along a random direction, what the entries do to a loss cancels, and can fall below its rounding. The claim shows no
uphill direction either, so a missing gradient needs tests of its own.
"""

import math

import torch

from gradproof.checking.bench import Bench
from gradproof.checking.call import LayerError
from gradproof.checking.tensors import finite, narrow, norm, typical, wide
from gradproof.checking.truth.line import Measurement, Scale
from gradproof.checking.truth.search import Search

REDUCTION = 8
"""A variable is reduced if it has this many times as many entries as the outputs."""
FAR = (Scale(2.0**7), Scale(2.0**14))
"""Lines long enough to show a branch that a small factor keeps below the rounding of the output."""


def is_reduced(bench: Bench, index: int) -> bool:
    pairs = zip(bench.cotangents, bench.outputs, strict=True)
    return bench.call.point[index].numel() >= REDUCTION * sum(y.numel() for v, y in pairs if v is not None and v.any())


def could_hide_entries(bench: Bench, index: int, resolution: float) -> bool:
    """Whether entries of a reduced gradient could be wholly wrong unseen: one of n is 1/n of the slope uphill."""
    is_blunt = resolution * bench.call.point[index].numel() > 1
    return bench.precision.dtype != torch.float64 and is_blunt and is_reduced(bench, index)


def along_claimed_zeros(bench: Bench, index: int) -> Measurement | None:
    """A mismatch on growing or shifting all the entries whose gradient is said to be zero."""
    zeros = wide(bench.gradients[index]) == 0
    if bench.precision.dtype == torch.float64 or not is_reduced(bench, index) or not zeros.any():
        return None
    x = finite(wide(bench.call.point[index]))
    for direction in ((x / (typical(x) or 1.0)).clamp(-2, 2), torch.ones_like(x)):
        search = Search(bench, index, bench.cotangents, direction * zeros, aligned=True)
        # In half precision, a few rows move a loss by more than its rounding only over a long line.
        scales = search.plan.scales
        search.run(lambda _: False, (scales[0], max(scales)) if bench.precision.is_half else scales[:1])
        if search.mismatch and not search.mismatch.is_flat:
            return search.mismatch
    return None


def matters_from_afar(bench: Bench, index: int) -> bool:
    """Whether a variable that the graph does not reach moves the output steadily over a very long line."""
    if index not in bench.missing or not bench.precision.is_half:
        return False
    search = Search(bench, index, bench.cotangents, bench.draws.signed(bench.call.point[index]))
    search.run(lambda _: False, FAR)
    return search.mismatch is not None and not search.mismatch.is_flat


def unseen_slope(bench: Bench, index: int, matches: list[Measurement]) -> float:
    """The norm of a gradient that lines along a random direction could not tell from zero."""
    root = math.sqrt(bench.call.point[index].numel())
    return min(found.allowance * root / (8 * found.line.length) for found in matches)


def could_hide_a_slope(bench: Bench, index: int, matches: list[Measurement]) -> bool:
    """Whether a large move changes the output by more than the slope that the lines rule out would."""
    if not matches or not is_reduced(bench, index):
        return False
    x = finite(wide(bench.call.point[index]))
    unseen, size = unseen_slope(bench, index, matches), typical(x) or 1.0
    for move in (x, -x / 2, torch.full_like(x, size), size * bench.draws.signed(x)):
        point = list(bench.call.point)
        point[index] = point[index] + narrow(move, point[index])
        try:
            changes = [finite(wide(a) - wide(b)) for a, b in zip(bench.call.values(point), bench.outputs, strict=True)]
        except (LayerError, RuntimeError):  # The outputs may change shape.
            continue
        change = matches[0].weighted(changes)
        if 4 * matches[0].forward_noise < change < 4 * unseen * norm(move):
            return True
    return False
