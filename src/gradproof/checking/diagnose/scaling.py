"""A part of a gradient that is off by a factor: fitting the factor, and putting it in words."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from gradproof.checking.diagnose.symptom import Symptom
from gradproof.checking.numerics.tensors import finite

ROUND_FACTORS = (0.0, -1.0, 2.0, 0.5)
SPARE_VALUES = 2
"""A free factor fits any one value. It is believed only if it fits this many more than there are factors."""
SHARP = 2.0**-9
"""With no values to spare, a round factor is believed only if it is known this well."""
MAX_NAMES = 2


class Scaling(NamedTuple):
    factor: float
    error: float
    """How far the factor could be off."""
    term: str = ""
    """What is scaled, if not the whole."""

    def is_near(self, value: float) -> bool:
        return abs(self.factor - value) <= self.error


def fit(symptom: Symptom, parts: Sequence[Tensor], names: Sequence[str] = ("",)) -> list[Scaling] | None:
    """The factors by which these summands of the truth are scaled, if that explains the claimed values."""
    known = symptom.known
    columns = torch.stack([(part / symptom.allowance)[known] for part in parts], 1).cpu()
    target = ((symptom.claimed - symptom.expected) / symptom.allowance)[known].cpu()
    if len(target) < len(parts) or not (columns.isfinite().all() and target.isfinite().all()):
        return None
    # Entries that are known exactly, such as zeros, would outweigh all others.
    sharpest = 1 / (4 * symptom.subject.precision.eps)
    weights = (sharpest / torch.maximum(columns.abs().amax(1), target.abs())).clamp(max=1)
    inverse = torch.linalg.pinv(columns * weights[:, None])
    changes, errors = (inverse @ (target * weights)).tolist(), (2 * torch.linalg.vector_norm(inverse, dim=1)).tolist()
    floor = 2 * symptom.subject.precision.eps + symptom.subject.approx
    found = [
        Scaling(1 + change, (error + floor) * max(1, abs(1 + change)), name)
        for change, error, name in zip(changes, errors, names, strict=True)
    ]
    rounded = [next((value for value in ROUND_FACTORS if each.is_near(value)), None) for each in found]
    found = [each if value is None else each._replace(factor=value) for each, value in zip(found, rounded, strict=True)]
    if any(abs(change) <= 2 * error for change, error in zip(changes, errors, strict=True)):
        return None
    is_sharp = None not in rounded and all(each.error <= SHARP for each in found)
    if not is_sharp and _independent_values(symptom, parts) < len(parts) + SPARE_VALUES:
        return None
    shifts = [(each.factor - 1) * finite(part) for each, part in zip(found, parts, strict=True)]
    # A larger part carries its rounding with it.
    extra = symptom.allowance * max(0, *(abs(each.factor) - 1 for each in found))
    if any(each.term for each in found):
        extra = extra + floor * 8 * sum(finite(part).abs() for part in parts)
    return found if symptom.is_explained_by(symptom.expected + sum(shifts), extra) else None


def _independent_values(symptom: Symptom, parts: Sequence[Tensor]) -> int:
    """Further cotangents tell more only as far as the output has entries."""
    entries = int(torch.stack([symptom.stands_out(part) for part in parts]).any(0).any(0).sum())
    outputs = sum(y.numel() for y in symptom.subject.outputs)
    return entries + min(len(symptom.claimed), outputs) - 1 if entries else 0


Sizes = Mapping[str, int]
Other = tuple[Scaling, Sizes]
"""The same scaling, fitted at other sizes."""


def in_words(label: str, scaling: Scaling, sizes: Sizes, other: Other | None, ranks: int) -> str:
    factor, term = scaling.factor, scaling.term
    is_ranks = ranks > 1 and (scaling.is_near(ranks) or scaling.is_near(1 / ranks))
    origin = f" (there are {ranks} ranks)" if is_ranks else _origin(scaling, sizes, other)
    if term:
        if factor == 0:
            return f"{label} lacks the term  {term}"
        if factor == -1:
            return f"{label} has the wrong sign on the term  {term}"
        return f"{label} has {_number(scaling)}x{origin} the term  {term}"
    if factor in (0, -1):
        return f"{label} {'has the wrong sign' if factor else 'is zero'}"
    sign = "has the wrong sign and " * (factor < 0)
    if abs(factor) > 1:
        return f"{label} {sign}is {_number(scaling).lstrip('-')}x too large{origin}"
    inverse = Scaling(1 / abs(factor), scaling.error / factor**2)
    return f"{label} {sign}is {_number(inverse)}x too small{origin}"


def _number(scaling: Scaling) -> str:
    """With enough digits to tell it from 1, and no more than are known."""
    size = abs(scaling.factor)
    known = math.ceil(math.log10(size / scaling.error)) + 1
    wanted = 3 + max(0, math.ceil(-math.log10(abs(size - 1) or 1)) - 1) + (1 < size < 2)
    return f"{scaling.factor:.{max(min(known, wanted), 2)}g}"


def _origin(scaling: Scaling, sizes: Sizes, other: Other | None) -> str:
    """The expression in the sizes that the factor is, if the fit is sharp enough to single one out."""
    size = scaling._replace(factor=abs(scaling.factor))
    if size.factor in (0, 1) or size.error > min(abs(size.factor - 1), size.factor) / 8:
        return ""
    names = [text for text, value in _expressions(sizes) if size.is_near(value)]
    if other is None:
        # Many expressions lie close together, and 2 is far more often a constant than a size.
        is_clear = size.factor not in ROUND_FACTORS and size.error <= SHARP * min(abs(size.factor - 1), size.factor)
        simplest = [name for name in names if len(name) <= len(names[0]) + 1][:MAX_NAMES]
        return f" (a factor equal to {' or '.join(simplest)} here)" if names and is_clear else ""
    second, values = other[0]._replace(factor=abs(other[0].factor)), dict(_expressions(other[1]))
    if abs(second.factor - size.factor) <= second.error + size.error:
        return ""
    names = [name for name in names if name in values and second.is_near(values[name])]
    return f" (a factor of {names[0]})" if names else " (a factor that is not constant)"


def _expressions(sizes: Sizes) -> Iterator[tuple[str, float]]:
    """Simplest first."""
    long = {name: size for name, size in sizes.items() if size > 1}
    for a, n in long.items():
        yield from {a: n, f"1/{a}": 1 / n, f"sqrt({a})": n**0.5, f"1/sqrt({a})": n**-0.5}.items()
    for a, n in long.items():
        for top, bottom, ratio in ((a, f"({a}-1)", n / (n - 1)), (a, f"({a}+1)", n / (n + 1))):
            yield from {f"{top}/{bottom}": ratio, f"{bottom}/{top}": 1 / ratio}.items()
            yield from {f"sqrt({top}/{bottom})": ratio**0.5, f"sqrt({bottom}/{top})": ratio**-0.5}.items()
    for (a, n), (b, m) in itertools.permutations(long.items(), 2):
        yield from {f"{a}/{b}": n / m, f"sqrt({a}/{b})": (n / m) ** 0.5}.items()
    for (a, n), (b, m) in itertools.combinations(long.items(), 2):
        yield from {f"{a}*{b}": n * m, f"1/({a}*{b})": 1 / (n * m)}.items()
        yield from {f"{a}*{b}/({a}*{b}-1)": n * m / (n * m - 1), f"({a}*{b}-1)/({a}*{b})": 1 - 1 / (n * m)}.items()
