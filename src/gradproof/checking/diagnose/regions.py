"""Words for a set of entries: by the values that the arguments have there, or by position."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from gradproof.checking.diagnose.symptom import CLEAR, Symptom
from gradproof.checking.numerics.tensors import is_inexact

Candidate = tuple[str, Tensor]
UNLIKELY = 500
"""A threshold is believed if there are this many other ways to choose as many entries."""
PLAUSIBLE = 10
"""The same for a test with no free number."""
COVER = 0.9
"""Of the entries of a region that could show the error, at least this share do."""
NEAR = 0.5


class Region(NamedTuple):
    text: str
    inside: Tensor
    place: str
    """The text again if it goes by position, which a fault that depends on the values can match by chance."""


def describe(symptom: Symptom, wrong: Tensor, right: Tensor) -> Region | None:
    """A region that holds all the `wrong` entries and next to none of the `right` ones. Others are not telling."""
    count, total = int(wrong.sum()), int(wrong.sum() + right.sum())
    if not 0 < count < total:
        return None
    ways = math.comb(total, min(count, total - count, 4))
    arguments = [(name, x.expand(wrong.shape)) for name, x in symptom.arguments() if x.numel() > 1]
    excess, places = symptom.excess.amax(0), _by_position(wrong)
    faint = wrong & (excess > 1) & (excess < CLEAR**2)
    candidates = [
        (PLAUSIBLE, (region for name, x in arguments for region in _special(name, x))),
        (PLAUSIBLE, _by_lookups(symptom, wrong)),
        (PLAUSIBLE / 2, places),
        (UNLIKELY, (region for name, x in arguments for region in _beyond(name, x, wrong, right, faint))),
    ]
    for needed, regions in candidates:
        for text, region in regions if ways >= needed else ():
            strays = int((region & right).sum())
            if not (wrong & ~region).any() and strays <= (1 - COVER) * count and (right & ~region).any():
                return Region(text, region, text if regions is places else "")
    return None


def _special(name: str, x: Tensor) -> Iterator[Candidate]:
    if x.dtype == torch.bool:
        yield from [(f"where {name} is False", ~x), (f"where {name} is True", x)]
    elif not is_inexact(x):
        yield f"where {name} is {int(x.min())}", (x == x.min()) & (x < 0)
    else:
        zero, largest = x == 0, x == x.amax(-1, keepdim=True)
        if x.ndim > 1 and x.shape[-1] > 1:
            yield f"in the rows where {name} is all 0", zero.all(-1, keepdim=True).expand(x.shape)
        yield from [(f"where {name} is 0", zero), (f"where |{name}| is 1", x.abs() == 1)]
        if _straddles(x):
            yield from [(f"where {name} < 0", x < 0), (f"where {name} > 0", x > 0)]
            yield from [(f"where {name} <= 0", x <= 0), (f"where {name} >= 0", x >= 0)]
        if _straddles(x.abs() - 1):
            yield f"where |{name}| > 1", x.abs() > 1
        yield f"where {name} ties for the largest of its row", largest & (largest.sum(-1, keepdim=True) > 1)
        if x.ndim > 1:
            yield f"in the rows where {name} has a 0", zero.any(-1, keepdim=True).expand(x.shape)
            yield f"in the rows where {name} is constant", largest.all(-1, keepdim=True).expand(x.shape)


def _straddles(gap: Tensor) -> bool:
    """Whether there are values close to an edge on both of its sides. If not, the true edge may be elsewhere."""
    return bool(((gap > 0) & (gap < NEAR)).any() and ((gap < 0) & (gap > -NEAR)).any())


def _by_lookups(symptom: Symptom, like: Tensor) -> Iterator[Candidate]:
    call = symptom.call
    for slot, x in zip(call.slots, call.given, strict=True):
        if like.ndim and x.layout == torch.strided and x.dtype in (torch.int32, torch.int64) and x.numel():
            counts = x[(x >= 0) & (x < len(like))].bincount(minlength=len(like)).to(like.device)
            yield f"in the rows that {slot.name} repeats", _along(counts > 1, 0, like)


def _along(chosen: Tensor, axis: int, like: Tensor) -> Tensor:
    return chosen.view([-1 if k == axis else 1 for k in range(like.ndim)]).expand(like.shape)


def _by_position(wrong: Tensor) -> Iterator[Candidate]:
    for axis, length in enumerate(wrong.shape):
        unit = ("entry", "entries") if wrong.ndim == 1 else ("row", "rows") if not axis else ("column", "columns")
        suffix = ""
        if wrong.ndim > 2:
            unit, suffix = ("position", "positions"), f" along axis {axis}"
        hit = wrong.movedim(axis, 0).reshape(length, -1).any(1)
        for text, chosen in _runs(hit, *unit):
            yield f"in {text}{suffix}", _along(chosen, axis, wrong)
    for text, chosen in _runs(wrong.reshape(-1), "entry", "entries"):
        yield f"in {text}", chosen.view(wrong.shape)
    if wrong.ndim >= 2:
        everywhere = torch.ones_like(wrong)
        yield from [("on the diagonal", everywhere.triu().tril()), ("above the diagonal", everywhere.triu(1))]
        yield from [("below the diagonal", everywhere.tril(-1)), ("off the diagonal", ~everywhere.triu().tril())]


def _runs(hit: Tensor, one: str, many: str) -> Iterator[Candidate]:
    places, index = hit.nonzero().reshape(-1), torch.arange(len(hit), device=hit.device)
    first, last, length = int(places[0]), int(places[-1]), len(hit)
    if last == length - 1:
        count = length - first
        yield f"the last {one}" if count == 1 else f"the last {count} of {length} {many}", index >= first
    if first == 0:
        yield f"the first {one}" if last == 0 else f"the first {last + 1} of {length} {many}", index <= last
    if len(places) > 3:
        yield f"the {'odd' if first % 2 else 'even'} {many}", index % 2 == first % 2


def _beyond(name: str, x: Tensor, wrong: Tensor, right: Tensor, faint: Tensor) -> Iterator[Candidate]:
    """The threshold lies somewhere between the values seen, so the text gives the value at which the error starts.

    An error that is `faint` there has no threshold: it only grows out of the rounding.
    """
    for text, values in ((name, x), (f"|{name}|", x.abs())) if is_inexact(x) else ():
        low, high = values[wrong].min().item(), values[wrong].max().item()
        if low == high and int(wrong.sum()) > 1:
            yield f"where {text} is {low:.4g}", values == low
        elif values[right].max() < low and not faint[values == low].any():
            yield f"where {text} >= {low:.4g} (right up to {values[right].max().item():.4g})", values >= low
        elif values[right].min() > high and not faint[values == high].any():
            yield f"where {text} <= {high:.4g} (right from {values[right].min().item():.4g})", values <= high
