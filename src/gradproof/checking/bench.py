"""The first pass through a layer, which the sources of truth and the probes all start from."""

import copy
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from gradproof.checking.call import Arrange, Call, LayerError, Pass, Quantity
from gradproof.checking.compare import Comparison, Oracle, compare
from gradproof.checking.evidence import Evidence, Reading, bounded, located
from gradproof.checking.precision import Precision
from gradproof.checking.tensors import (
    Cotangents,
    Draws,
    Tensors,
    all_finite,
    as_real,
    equal,
    finite,
    identical,
    narrow,
    norm,
    peak,
    sample,
    typical,
    ulp,
    wide,
)
from gradproof.errors import UsageError
from gradproof.results import FORWARD, Cause, Finding

Kind = Literal["forward", "gradient", "tangent"]
# The distance of a neighbour in units of rounding: enough to break ties, too little to leave the smooth pieces
# that meet at the point.
HALF_STEPS, SINGLE_STEPS, DOUBLE_STEPS = 8, 256, 4096
MAX_ALONE = 4
"""The most outputs that are also judged one at a time."""
IMBALANCE = 32
"""An output that moves this many times further than is usual hides the others."""
PEAK_ULPS = 64
"""Between two results of the layer, any entry may differ by this many units of the largest."""


class Bench:
    """A call, its outputs at the given values, and the gradients that it claims for one random cotangent."""

    def __init__(self, call: Call, seed: int, approx: float, precision: Precision | None = None) -> None:
        self.call, self.approx, self.draws = call, approx, Draws(seed)
        self.not_checked: dict[str, str] = {}
        self._peaks: dict[int, float] = {}
        self.hasty = False
        self.judge_at: Callable[[Tensors], list[Reading]] = lambda _: []
        """The readings of the same source of truth at other values."""
        self.output_names: Sequence[str] = ()
        self.first: Pass = call.forward()
        call.takes_leaves = [x._version for x in self.first.fed] == self.first.versions
        self.outputs = [y.clone() for y in self.first.outputs]
        if any(y.element_size() < 2 for y in self.outputs):
            raise UsageError(f"{call.name} returns a float8 tensor; cast it wider in the layer, and pass against=")
        if not self.outputs:
            raise UsageError(f"{call.name} returned no floating tensor, so it has no gradient to check")
        self.precision = precision or Precision(call, self.outputs)
        self.largest = max(tensor.numel() for tensor in (*call.point, *self.outputs))
        self.finite = [all_finite(y) for y in self.outputs]
        # An output without a graph is declared constant, unless all are: then the gradient is missing.
        tracked = [y.requires_grad for y in self.first.native]
        self.used = tracked if any(tracked) and precision is None else [True] * len(tracked)
        self.weights: Tensors | None = None
        """Factors on every cotangent."""
        self.cotangents = self.as_cotangents([self.draws.signed(y) for y in self.outputs])
        self.gradients: Tensors = []
        self.missing: set[int] = set()
        self.second: Tensors | LayerError | None = None
        """What a second backward pass through the first graph gave, before any other call could disturb it."""
        self.writes = False
        """Whether the first pass was seen to change an argument or a cotangent."""
        self.reusable = False
        """Whether a graph is known to give the same gradient twice."""
        self._graph, self._graph_number = self.first, call.state.passes

    def take_gradients(self, twice: bool = False, watch: bool = False) -> None:
        try:
            gradients = self.first.backward(self.cotangents, retain=twice)
        except LayerError as error:
            if not twice:
                raise
            # Compiled code may refuse to keep its graph.
            self.first, self.second = self.call.forward(), error
            gradients = self.first.backward(self.cotangents)
        self.gradients, self.missing = [g.clone() for g in gradients], self.first.missing
        if watch:
            sent = [(as_real(a), b) for a, b in zip(self.first.sent, self.cotangents, strict=True) if a is not None]
            fed = [
                pair for pair in zip(self.first.fed, self.call.given, strict=True) if pair[1].layout == torch.strided
            ]
            self.writes = not all(b is None or identical(a, b) for a, b in (*fed, *sent))
        if twice and self.second is None:
            try:
                second = self.first.backward(self.cotangents)
            except LayerError as error:
                self.second = error
            else:
                self.reusable = all(map(identical, second, self.gradients))
                self.second = self.gradients if self.reusable else [g.clone() for g in second]
        self._graph_number = -1

    def backward(self, cotangents: Cotangents, arrange: Arrange | None = None) -> Tensors:
        """The gradients at the given values, through the last graph if no call has come between."""
        if not self.reusable or self._graph_number != self.call.state.passes:
            self._graph = self.call.forward()
            self._graph_number = self.call.state.passes
        return self._graph.backward(cotangents, retain=self.reusable, arrange=arrange)

    def as_cotangents(self, values: Sequence[Tensor]) -> list[Tensor | None]:
        """Float64 values as cotangents in the outputs' dtypes; zero where an output is not finite."""
        if self.weights:
            values = [v * weight for v, weight in zip(values, self.weights, strict=True)]
        return [
            narrow(v if is_finite else v * wide(y).isfinite(), y) if used else None
            for v, y, used, is_finite in zip(values, self.outputs, self.used, self.finite, strict=True)
        ]

    def weighted(self, weights: Tensors) -> "Bench":
        bench = copy.copy(self)
        bench.weights, bench._peaks = weights, {}
        bench.cotangents = bench.as_cotangents([self.draws.signed(y) for y in self.outputs])
        bench.gradients = [g.clone() for g in bench.backward(bench.cotangents)]
        return bench

    def each_output(self) -> Iterator["Bench"]:
        """This bench for one output at a time, smallest first: a scalar loss drowns beside a large tensor."""
        used = sorted((k for k, used in enumerate(self.used) if used), key=lambda k: self.outputs[k].numel())
        for kept in used[:MAX_ALONE] if len(used) > 1 and not self.weights else ():
            yield self.weighted([self.draws.signed(y).new_tensor(k == kept) for k, y in enumerate(self.outputs)])

    def balanced(self, changes: Tensors | None) -> "Bench | None":
        """This bench with less weight on outputs that move far more than the rest, and so would hide them.

        None if there are no such outputs. `changes` is how a small step moved them, where one has been taken.
        """
        if self.precision.is_half or self.weights:
            return None
        if changes is None:
            step = math.sqrt(self.precision.eps)
            moves = [self.draws.signed(x) * (step * typical(x)) for x in self.call.point]
            try:
                moved = self.call.values([x + narrow(move, x) for x, move in zip(self.call.point, moves, strict=True)])
                changes = [finite(wide(a) - wide(b)) for a, b in zip(moved, self.outputs, strict=True)]
            except (LayerError, RuntimeError):  # The outputs may change shape.
                return None
        sizes = [norm(change) / math.sqrt(change.numel() or 1) for change in changes]
        if not math.isfinite(max(sizes)) or all(_mostly_above(change, max(sizes) / IMBALANCE) for change in changes):
            return None
        usual = list(map(typical, changes))
        level = min((size for size, used in zip(usual, self.used, strict=True) if used and size), default=0.0)
        level = max(level, max(sizes) * self.precision.eps / IMBALANCE)
        if not max(sizes) > IMBALANCE * level:
            return None
        return self.weighted([(level / change.abs()).clamp(max=1) for change in changes])

    def structured_cotangents(self) -> list[Tensor | None]:
        """Cotangents with a mean and a part along the output. Random ones all but cancel in the reductions of a
        normalisation, and so hide a missing term."""
        values = []
        for y in self.outputs:
            shape = finite(wide(y))
            size = norm(shape) / math.sqrt(max(y.numel(), 1))
            values.append((self.draws.signed(y) + 1 + (shape / size).clamp(-4, 4) if size else 1 + shape) / 2)
        return self.as_cotangents(values)

    def compare(self, claimed: Sequence[Tensor], expected: Sequence[Tensor], oracle: Oracle) -> list[Comparison]:
        # An approximation is good relative to the tensor's larger entries, not to each small one.
        usual = (
            [min(peak(x), 4 * norm(x) / math.sqrt(x.numel() or 1)) for x in map(finite, map(wide, expected))]
            if self.approx
            else ()
        )
        return compare(claimed, expected, oracle, self.precision, self.approx, self.largest, usual)

    def is_same(self, got: Tensors, expected: Tensors, plain: Tensors) -> bool:
        """A cheap test that two results of the layer differ by rounding at most. `plain` gives their usual size."""
        for a, b, usual in zip(got, expected, plain, strict=False):
            if a is b or equal(a, b):
                continue
            if a.shape != b.shape:
                return False
            if id(usual) not in self._peaks:
                self._peaks[id(usual)] = peak(finite(usual))
            limit = 0.0 if self.precision.is_half else PEAK_ULPS * self.precision.eps * self._peaks[id(usual)]
            if not (a - b).abs_().max().item() <= limit and not identical(a, b):
                return False
        return len(got) == len(expected)

    def compare_with_itself(
        self,
        claimed: Sequence[Tensor],
        expected: Sequence[Tensor],
        quantity: Quantity,
        seeds: Cotangents,
        only: int | None = None,
    ) -> list[Comparison]:
        """Two results of the layer itself. It may take another path for each, and faults of this kind are gross."""
        slack = 0.0 if self.precision.is_half else math.sqrt(self.precision.eps)
        plain = self.gradients if quantity is Call.gradients else self.outputs if quantity is Call.values else expected
        usual = [max(typical(tensor), PEAK_ULPS * slack * peak(finite(tensor))) for tensor in plain]
        oracle = Itself(self, quantity, seeds, only)
        return compare(claimed, expected, oracle, self.precision, self.approx + slack, self.largest, usual)

    def label(self, index: int) -> str:
        name = self.call.variables[index].name
        return f"d{name}" if name.isidentifier() and len(name) <= 6 else f"d({name})"

    def output_name(self, index: int) -> str:
        if len(self.output_names) == len(self.outputs):
            return self.output_names[index]
        return "y" if len(self.outputs) == 1 else f"y{index}"

    def passed(self, index: int, margin: float, resolution: float | None) -> Reading:
        finding = Finding(self.label(index), "pass", margin=margin, resolution=resolution)
        return Reading(self.call.variables[index].name, finding)

    def undecided(self, index: int, cause: Cause, detail: str) -> Reading:
        return Reading(self.call.variables[index].name, Finding(self.label(index), "inconclusive", detail, cause=cause))

    def wrong(self, comparison: Comparison, kind: Kind, index: int, seeds: Cotangents) -> Reading:
        """The failure that a comparison shows."""
        is_gradient = kind == "gradient"
        key, label = (self.call.variables[index].name, self.label(index)) if is_gradient else (FORWARD, FORWARD)
        name = label if is_gradient else self.output_name(index)
        expected = comparison.expected
        if comparison.unjudged is not None:
            expected = expected.masked_fill(comparison.unjudged, torch.nan)
        missing = is_gradient and index in self.missing and not comparison.claimed.any()
        evidence = Evidence(kind, index, seeds, comparison.claimed.clone(), expected, comparison.allowance, missing)
        finding = Finding(label, "fail", margin=bounded(comparison.margin))
        if not comparison.whole:
            detail = f"at a kink or tie, each entry of {name} is possible but not all together: shares must sum to one"
            return Reading(key, replace(finding, detail=detail, margin=None), replace(evidence, expected=None))
        if comparison.margin <= 1:
            detail = (
                f"{name} is {abs(comparison.bias):.2g} too {'large' if comparison.bias > 0 else 'small'} relative to "
                f"its size, over all entries together; rounding explains {comparison.bias_limit:.1g}"
            )
            margin = abs(comparison.bias) / comparison.bias_limit
            return Reading(key, replace(finding, detail=detail, margin=margin), evidence)
        return Reading(key, located(finding, name, evidence), evidence)


def _mostly_above(tensor: Tensor, level: float) -> bool:
    entries = sample(tensor)
    return 2 * int(F.hardshrink(entries, level).count_nonzero()) >= entries.numel()


class Itself:
    """The layer as its own oracle: what it gives when its arguments change by a few units of rounding."""

    def __init__(self, bench: Bench, quantity: Quantity, seeds: Cotangents = (), only: int | None = None) -> None:
        """With `only`, that variable alone moves."""
        self.bench, self.quantity, self.seeds, self.only = bench, quantity, seeds, only
        self.draws, self.point = bench.draws, bench.call.point
        self.per_variable = quantity is Call.gradients
        self.is_exact = bench.hasty or not bench.precision.is_half
        self._units: Tensors = []

    @property
    def units(self) -> Tensors:
        """One unit of the working precision at each entry; at a zero, that of a typical entry."""
        if not self._units:
            precision = self.bench.precision
            for x in map(wide, self.point):
                size = finite(x).abs().where(x != 0, typical(x) or 1.0)
                self._units.append(ulp(size, precision.dtype) * (precision.eps / torch.finfo(precision.dtype).eps))
        return self._units

    def at(self, steps: Tensors, seeds: Cotangents) -> Tensors | None:
        pairs = zip(self.point, steps, self.units, strict=True)
        point = [narrow(torch.addcmul(wide(x), step, unit), x) for x, step, unit in pairs]
        if self.only is not None:
            point = [moved if k == self.only else self.point[k] for k, moved in enumerate(point)]
        try:
            return [wide(tensor).clone() for tensor in self.quantity(self.bench.call, point, seeds)]
        except LayerError:
            return None

    def nearby(self, moves: Tensors, rounded: bool = False) -> Tensors | None:
        eps = self.bench.precision.eps
        reach = HALF_STEPS if self.bench.precision.is_half else SINGLE_STEPS if eps > 1e-10 else DOUBLE_STEPS
        return self.at([move * reach for move in moves], self.seeds)

    def rounding(self) -> Tensors | None:
        # Both points are on one ray from the given one, and so on the same side of any kink there.
        ray = [(self.draws.signed(x) * 4).round() for x in self.point]
        eps = self.bench.precision.eps
        seeds = [v if v is None else narrow(wide(v) * (1 + 4 * eps * self.draws.signed(v)), v) for v in self.seeds]
        near, far = self.at(ray, self.seeds), self.at([2 * step for step in ray], seeds)
        if near is None or far is None:
            return None
        return [(b - a) / 3 for a, b in zip(near, far, strict=True)]
