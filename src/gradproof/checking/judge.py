"""The whole check as a function from a prepared call to a report. It does not raise a verdict, diagnose or publish."""

import math
import operator
import time
from collections.abc import Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, field, replace
from functools import partial

from gradproof.checking import messages
from gradproof.checking.evidence import Reading
from gradproof.checking.layers.base import LayerError, NoForwardMode
from gradproof.checking.layers.pytorch.adapter import TorchLayer
from gradproof.checking.layers.pytorch.preparing.against import ReferenceCall, reference_for
from gradproof.checking.layers.pytorch.preparing.prepare import LayerCall
from gradproof.checking.layers.pytorch.preparing.symmetry import (
    is_diagonal,
    is_symmetric,
    reads_one_triangle,
    symmetrised,
)
from gradproof.checking.layers.pytorch.running.call import Call, GradientCall
from gradproof.checking.layers.pytorch.running.refusals import is_refusal
from gradproof.checking.layers.pytorch.state.isolation import isolated
from gradproof.checking.layers.replicas import Replicas
from gradproof.checking.numerics.tensors import all_finite, dtype_name, magnitudes, moved
from gradproof.checking.options import Options
from gradproof.checking.probes import JAX_PROBES, NAMES, PROBES, SHARDED_PROBES
from gradproof.checking.probes.base import Baseline, JudgeCall
from gradproof.checking.probes.batching import batched_gradients
from gradproof.checking.probes.for_ranks import disagreements
from gradproof.checking.start import Start, begin, begin_as_needed, reference_truth
from gradproof.checking.truth.entries import Truth
from gradproof.checking.verdicts.gradients import Gradients
from gradproof.checking.verdicts.means import judge_means
from gradproof.checking.verdicts.sources import DIFFERENCES, earned_replay, judge_forward
from gradproof.checking.verdicts.tangents import judge_tangents
from gradproof.errors import UsageError
from gradproof.results import Result, Verdict

SECOND_ORDER = " (order 2)"
EARLY = ("async_collectives", "first_call", "value_under_vjp")
"""These probes run before any truth is sought, since what they find would be taken for another fault."""
MOVED_VALUES = "moved_values"
"""It is part of the rule for a pass, so it runs whatever the probes. But it can be waived like one."""


@dataclass
class Report:
    """A `Result`, and the live objects behind it."""

    call: LayerCall
    options: Options
    reference: ReferenceCall | None
    readings: dict[str, Reading] = field(default_factory=dict)
    start: Start | None = None
    """The first pass that the evidence refers to: that of the double backward if the failure is there."""
    truths: dict[int, Truth] = field(default_factory=dict)
    """By variable of `start`, the truth that judged it."""
    truth_name: str = DIFFERENCES
    error: Exception | None = None
    """What the layer raised, if that decided the verdict."""
    probes: list[str] = field(default_factory=list)
    not_checked: dict[str, str] = field(default_factory=dict)
    symmetric: set[int] = field(default_factory=set)
    """The variables that were judged as symmetric matrices."""
    replicas: Replicas = field(default_factory=Replicas)
    seconds: float = 0.0

    @property
    def failures(self) -> list[Reading]:
        return [reading for reading in self.readings.values() if reading.failed]

    def resumed(self) -> AbstractContextManager[None]:
        """Within this, `start` and `truths` may be used: the layer is called in isolation."""
        return isolated(self.options.seed, self.call, self.reference, self.replicas)

    @property
    def result(self) -> Result:
        findings = {key: reading.finding for key, reading in self.readings.items()}
        verdicts = {finding.verdict for finding in findings.values()}
        verdict: Verdict = "fail" if "fail" in verdicts else "inconclusive" if "inconclusive" in verdicts else "pass"
        lead = self.call.variables[0].tensor
        dtypes = dict.fromkeys(dtype_name(slot.tensor.dtype) for slot in self.call.variables)
        return Result(
            layer=self.call.name,
            truth=self.reference.name if self.reference else self.truth_name,
            dtype="+".join(dtypes),
            device=str(lead.device),
            verdict=verdict,
            cause=next((f.cause for f in findings.values() if f.cause and verdict == "inconclusive"), None),
            sizes=self.reference.sizes if self.reference else {},
            shapes={slot.name: list(slot.tensor.shape) for slot in self.call.slots},
            findings=findings,
            margin=max((f.margin for f in findings.values() if f.margin is not None), default=None),
            resolution=max((f.resolution for f in findings.values() if f.resolution is not None), default=None),
            precision=str(self.start.subject.precision) if self.start else "",
            probes=self.probes,
            not_checked=self.not_checked,
            waived=dict(self.options.waive),
            notes=[messages.symmetrised(self.call.variables[k].name) for k in sorted(self.symmetric)]
            + [messages.on_its_pattern(self.call.slots[k].name) for k in self.call.sparse],
            seed=self.options.seed,
            seconds=self.seconds,
        )

    def add(self, readings: list[Reading]) -> None:
        self.readings.update((reading.key, reading) for reading in readings)

    def raised(self, error: LayerError, probe: str | None = None) -> None:
        """Record that the layer raised: a refusal leaves no verdict, and anything else is a failure."""
        self.error = error.error
        self.add(
            [messages.raised(error, probe is None and (error.stage == "forward" or is_refusal(error.error)), probe)]
        )


def judge(call: LayerCall, options: Options) -> Report:
    """Judge the call at its values. Raises only `UsageError` and `FormulaError`."""
    for name in (*(options.probes or ()), *options.waive.keys() - {MOVED_VALUES}):
        if name not in NAMES:
            raise UsageError(f"there is no probe {name!r}; the probes are {', '.join(NAMES)}")
    if call.sparse and (options.order == 2 or options.jvp):  # torch cannot take the making of a sparse tensor further.
        raise UsageError("a sparse argument is judged in reverse mode at first order only; leave it out with wrt=")
    started = time.perf_counter()
    report = Report(call, options, None if options.against is None else reference_for(call, options.against))
    _complete(report)
    # A rank whose copy differed at all, in any call, has to earn a pass of its own.
    for rank in sorted(report.replicas.apart):
        if not report.failures:
            _complete(other := Report(call, options, report.reference, replicas=Replicas(rank)))
            report = other if other.failures or (report.result.passed and not other.result.passed) else report
    report.seconds = time.perf_counter() - started
    return report


def _complete(report: Report) -> None:
    replicas = report.replicas
    with report.resumed():
        try:
            _judge(report)
        except LayerError as error:
            report.raised(error)
        except UsageError:
            if not replicas.breakdown:
                raise
    report.not_checked |= replicas.not_checked
    if replicas.breakdown:
        report.error, report.readings = replicas.breakdown, {}
        report.add([messages.breakdown(replicas.breakdown, replicas.probe)])
    elif replicas.apart:
        report.add([messages.on_rank(each, replicas.shown) for each in report.readings.values() if not each.passed])


def _judge(report: Report) -> None:
    options, reference = report.options, report.reference
    names = reference.formula.outputs if reference and reference.formula else ()
    begun = partial(begin, report.call, options, names, options.runs("backward_twice"), options.runs("mutation"))
    start = report.start = begin_as_needed(report.call, begun)
    plain = Baseline(start, lambda *_: {}, report.not_checked, options.waive)
    if report.replicas.apart and not report.replicas.shown and (found := disagreements(plain)):
        report.replicas.apart.clear()  # These readings name their ranks.
        report.add(found)
        return
    _probe(report, plain, EARLY)
    if report.readings:
        return
    subject, first = start.subject, start.claim
    for index, used in enumerate(subject.used):
        if not used:
            report.not_checked[f"the gradient of output {index}"] = "it does not require grad"
    if not all(subject.finite):
        report.not_checked["infinite outputs"] = "they have no derivative"
    truth = reference_truth(start, reference) if reference else None
    is_exact = _first_order(report, start, truth)
    if report.failures and not reference and _on_symmetric_matrices(report, start):
        return
    # A gradient that is not finite, or never the same, has nothing for a probe to agree with.
    is_open = not all(reading.passed for reading in report.readings.values())
    varies = any(reading.finding.cause == "not repeatable" for reading in report.readings.values())
    if is_open and (report.failures or varies or not all(map(all_finite, first.gradients))):
        return
    judge_call: JudgeCall = partial(_judge_call, report, truth) if is_exact else lambda *_: {}
    if not is_open and MOVED_VALUES not in options.waive:
        _away_from_zero(report, start, judge_call)
    if not report.failures:
        _probe(
            report,
            Baseline(start, judge_call, report.not_checked, options.waive),
            [name for name in NAMES if name not in EARLY],
        )
    if is_open or report.failures:
        return
    truth = truth if is_exact else None
    if options.jvp:
        try:
            report.add(judge_tangents(subject, first, truth or earned_replay(subject, first.cotangents)))
        except LayerError as error:
            if not isinstance(error.error, NoForwardMode):
                raise
            report.not_checked["forward mode"] = str(error.error)
    if options.batched and not report.failures:
        _batched(report, start, "")
    if options.order == 2 and not report.failures:
        _second_order(report, start, truth)


def _first_order(report: Report, start: Start, truth: Truth | None) -> bool:
    """Returns whether single values could be compared, and not only means."""
    subject, reference = start.subject, report.reference
    if truth and reference:
        report.truths = dict.fromkeys(range(len(subject.names)), truth)
        forward = None if reference.draws_noise else judge_forward(subject, truth)
        # Random layers that share a seed may still draw differently, if only because their dtypes differ.
        if forward is None or (forward.failed and reference.state.is_random):
            report.add(judge_means(subject, start.claim, truth, report.options.samples, report.not_checked))
            return False
        report.add([forward])
        if not forward.passed:
            return True
    gradients = Gradients(subject, start.claim, truth)
    readings = gradients.judge(range(len(subject.names)))
    report.add(list(readings.values()))
    report.truths |= gradients.truths
    report.truth_name = gradients.truth_name([k for k in readings if not readings[k].passed] or readings)
    if truth and reference:
        report.add([messages.Wording(subject, "forward", k).detached(truth.name) for k in start.detached(reference)])
        for k in (k for k, used in gradients.truths.items() if used is not truth and not readings[k].finding.cause):
            why = f"its gradient is NaN here, so the truth was {gradients.truths[k].name}"
            report.not_checked[f"{subject.label(k)} against the {truth.name}"] = why
    return True


def _on_symmetric_matrices(report: Report, start: Start) -> bool:
    """Where a symmetric gradient fails because the layer reads one triangle, judge it again as a function of
    symmetric matrices. Returns whether that was done."""
    call, subject = report.call, start.subject
    # The gradient has to be symmetric itself, or one in the wrong triangle would pass.
    indices = [
        k
        for k, (slot, gradient) in enumerate(zip(call.variables, start.claim.gradients, strict=True))
        if report.readings[slot.name].failed and k not in report.symmetric
        if is_symmetric(gradient, slot.tensor, math.sqrt(subject.precision.eps))
        if reads_one_triangle(call, k, subject.outputs)
    ]
    if indices:
        report.symmetric.update(indices)
        report.call, report.readings, report.probes = symmetrised(call, indices), {}, []
        _judge(report)
    for k in indices:  # A triangular factor that starts as a diagonal matrix looks the same.
        if not report.failures and is_diagonal(call, k):
            report.add([messages.Wording(subject, "gradient", k).undecided("diagonal")])
    return bool(indices)


def _judge_call(report: Report, truth: Truth | None, call: Call, indices: Sequence[int]) -> dict[int, Reading]:
    start = begin(call, report.options)
    return Gradients(start.subject, start.claim, truth and truth.at(call.point)).judge(indices)


def _away_from_zero(report: Report, start: Start, judge_call: JudgeCall) -> None:
    """A gradient that is zero here may only be hidden, as by the zero-initialised half of an adapter."""
    subject, point = start.subject, start.subject.layer.point
    passes = [k for k, name in enumerate(subject.names) if report.readings[name].finding.resolution is None]
    if not (zero := [k for k in passes if point[k].numel() and not start.claim.gradients[k].any()]):
        return
    # First only the arguments that are zero move, since other values of the rest may leave the domain.
    for moving in dict.fromkeys([tuple(not x.any() for x in point), (True,) * len(point)]):
        steps = [magnitudes(x) * subject.draws.spread(x) * 2 * each for x, each in zip(point, moving, strict=True)]
        found = {}
        with suppress(LayerError):
            there = start.call.at(list(map(moved, point, steps)))
            # Where an output overflows, the move has left the domain.
            if zero and any(moving) and all(map(operator.ge, map(all_finite, there.forward().outputs), subject.finite)):
                found = judge_call(there, zero)
        for k, reading in found.items():
            if reading.finding.fault == "accuracy":  # The caller did not ask about rounding at these values.
                continue
            if reading.failed or reading.finding.resolution or reading.finding.cause == "straight-through":
                report.add([messages.at_moved_values(reading) if reading.failed else reading])
                zero.remove(k)
    report.add([messages.stays_zero(report.readings[subject.names[k]]) for k in zero])


def _probe(report: Report, baseline: Baseline, names: Sequence[str]) -> None:
    probes = JAX_PROBES if report.call.bridge else SHARDED_PROBES if report.replicas.ranks else PROBES
    for name in (name for name in probes if name in names and report.options.runs(name)):
        if report.replicas.breakdown:
            return
        report.replicas.probe = name
        try:
            failures = list(probes[name](baseline))
        except LayerError as error:
            if not is_refusal(error.error):
                report.raised(error, name)
                return
            report.not_checked[name] = f"the {error}"
            continue
        # Of several failures of one argument, the first stays.
        report.add([found.but(probe=name) for found in reversed(failures)])
        if failures:
            return
        if name not in report.not_checked:
            report.probes.append(name)
    if not report.replicas.breakdown:
        report.replicas.probe = None


def _second_order(report: Report, first: Start, truth: Truth | None) -> None:
    """The same check, applied to the backward pass."""

    def backward_of(call: Call) -> Call:
        return GradientCall(call, first.claim.cotangents, differentiable=True)

    try:
        start = begin(backward_of(report.call), replace(report.options, seed=report.options.seed + 1), uses_all=True)
    except LayerError as error:
        raise LayerError("backward", error.error) from error.error
    start.subject.precisions.update(first.subject.precisions)
    true = [truth.layer.evaluate("gradient", first.claim.cotangents)] if truth else []
    start.subject.effective.update(
        set(range(len(first.subject.names))) - first.subject.labels(first.claim.gradients, *true)
    )
    if truth and report.reference:
        second = [
            TorchLayer(backward_of(call).widened(report.reference.point[0].dtype))
            for call in report.reference.conventions
        ]
        truth = replace(truth, layer=second[0], conventions=second[1:], precisions={})
    gradients = Gradients(start.subject, start.claim, truth)
    readings = gradients.judge(range(len(start.subject.names))).values()
    report.add([each.renamed(each.key + SECOND_ORDER, each.finding.label + SECOND_ORDER) for each in readings])
    if report.failures:
        report.start, report.truths = start, gradients.truths
    elif report.options.batched:
        _batched(report, start, SECOND_ORDER)


def _batched(report: Report, start: Start, order: str) -> None:
    plain = Baseline(start, lambda *_: {}, report.not_checked, ())
    found = batched_gradients(plain, with_tangents=report.options.jvp and not order)
    report.add([each.renamed(f"{each.key}{order} (batched)", f"batched {each.finding.label}{order}") for each in found])
