"""The whole check as a function from a prepared call to a report. It does not raise a verdict, diagnose or publish."""

import time
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from functools import partial

from gradproof.checking.bench import Bench
from gradproof.checking.call import Call, GradientCall, LayerError
from gradproof.checking.evidence import Reading
from gradproof.checking.options import Options
from gradproof.checking.prepare import LayerCall
from gradproof.checking.probes import PROBES, is_refusal
from gradproof.checking.state import isolated
from gradproof.checking.tangent import judge_tangents
from gradproof.checking.tensors import Tensors, all_finite, dtype_name, wide
from gradproof.checking.truth.against import ReferenceCall, reference_for
from gradproof.checking.truth.base import Truth
from gradproof.checking.truth.differences import Differences
from gradproof.checking.truth.reference import Reference, widened
from gradproof.checking.truth.sampled import Sampled
from gradproof.results import FORWARD, Finding, Result, Verdict

SECOND_ORDER = " (order 2)"


@dataclass
class Report:
    """A `Result`, and the live objects behind it."""

    call: LayerCall
    options: Options
    reference: ReferenceCall | None
    readings: dict[str, Reading] = field(default_factory=dict)
    bench: Bench | None = None
    """The bench that the evidence refers to: that of the double backward if the failure is there."""
    truth: Truth | None = None
    """The source of truth for `bench`."""
    error: Exception | None = None
    """What the layer raised, if that decided the verdict."""
    probes: list[str] = field(default_factory=list)
    not_checked: dict[str, str] = field(default_factory=dict)
    seconds: float = 0.0

    @property
    def failures(self) -> list[Reading]:
        return [reading for reading in self.readings.values() if reading.failed]

    def resumed(self) -> AbstractContextManager[None]:
        """Within this, `bench` and `truth` may be used: the layer is called in isolation."""
        return isolated(self.options.seed, self.call, self.reference)

    def locate(self) -> None:
        """Find the worst entry of failures that were only seen along a direction. It changes no verdict."""
        with self.resumed():
            for reading in self.failures[:3] if self.truth else ():
                assert self.truth is not None
                if reading.evidence and reading.evidence.expected is None and reading.evidence.kind == "gradient":
                    found = self.truth.locate(reading)
                    finding = replace(found.finding, label=reading.finding.label)
                    self.readings[reading.key] = replace(found, key=reading.key, finding=finding)

    @property
    def result(self) -> Result:
        findings = {key: reading.finding for key, reading in self.readings.items()}
        verdicts = {finding.verdict for finding in findings.values()}
        verdict: Verdict = "fail" if "fail" in verdicts else "inconclusive" if "inconclusive" in verdicts else "pass"
        lead = self.call.variables[0].tensor
        dtypes = dict.fromkeys(dtype_name(slot.tensor.dtype) for slot in self.call.variables)
        precision = self.bench.precision.name if self.bench else ""
        return Result(
            layer=self.call.name,
            truth=self.reference.name if self.reference else "finite differences",
            dtype="+".join(dtypes),
            device=str(lead.device),
            verdict=verdict,
            cause=next((f.cause for f in findings.values() if f.cause and verdict == "inconclusive"), None),
            sizes=self.reference.sizes if self.reference else {},
            shapes={slot.name: list(slot.tensor.shape) for slot in self.call.slots},
            findings=findings,
            margin=max((f.margin for f in findings.values() if f.margin is not None), default=None),
            resolution=max((f.resolution for f in findings.values() if f.resolution is not None), default=None),
            precision=precision,
            probes=self.probes,
            not_checked=self.not_checked,
            waived=dict(self.options.waive),
            seed=self.options.seed,
            seconds=self.seconds,
        )

    def add(self, readings: list[Reading]) -> None:
        self.readings.update((reading.key, reading) for reading in readings)

    def raised(self, error: LayerError, probe: str | None = None) -> None:
        """Record that the layer raised: a refusal leaves no verdict, and anything else is a failure."""
        self.error = error.error
        if probe is None and (error.stage == "forward" or is_refusal(error.error)):
            finding = Finding(error.stage, "inconclusive", str(error), "the layer refuses this call", "refused")
        else:
            finding = Finding(error.stage, "fail", str(error), f"the {error.stage} pass raises", probe=probe)
        self.add([Reading(error.stage, finding)])


def judge(call: LayerCall, options: Options) -> Report:
    """Judge the call at its values. Raises only `UsageError` and `FormulaError`."""
    start = time.perf_counter()
    report = Report(call, options, None if options.against is None else reference_for(call, options.against))
    with report.resumed():
        try:
            _judge(report)
        except LayerError as error:
            report.raised(error)
    report.seconds = time.perf_counter() - start
    return report


def _judge(report: Report) -> None:
    options = report.options
    bench = report.bench = Bench(report.call, options.seed, options.approx)
    bench.not_checked, bench.hasty = report.not_checked, options.hasty
    if report.reference and report.reference.formula:
        bench.output_names = report.reference.formula.outputs
    bench.take_gradients(twice=options.runs("backward_twice"), watch=options.runs("mutation"))
    for index, used in enumerate(bench.used):
        if not used:
            report.not_checked[f"the gradient of output {index}"] = "it does not require grad"
    _first_order(report, bench)
    # A gradient that is not finite has nothing for a probe to agree with.
    is_open = any(reading.finding.verdict != "pass" for reading in report.readings.values())
    if is_open and (report.failures or not all(map(all_finite, bench.gradients))):
        return
    bench.judge_at = partial(_judge_at, report)
    _probe(report, bench)
    if is_open or report.failures:
        return
    exact = report.truth if type(report.truth) is Reference else None
    if options.jvp:
        report.add(judge_tangents(bench, exact))
    if options.order == 2 and not report.failures:
        _second_order(report, bench, exact)


def _first_order(report: Report, bench: Bench) -> None:
    reference = report.reference
    if reference is None:
        report.truth = Differences(bench)
        report.add(report.truth.judge())
        return
    if not reference.draws_noise:
        report.truth = Reference(bench, reference, reference.fixed)
        readings = report.truth.judge()
        # Random layers that share a seed may still draw differently, if only because their dtypes differ.
        if not (reference.state.is_random and readings[0].key == FORWARD and readings[0].failed):
            report.add(readings)
            return
    report.truth = sampled = Sampled(bench, reference, reference.fixed)
    sampled.samples = report.options.samples
    report.add(sampled.judge())


def _judge_at(report: Report, point: Tensors) -> list[Reading]:
    reference, options = report.reference, report.options
    if isinstance(report.truth, Sampled):
        return []
    bench = Bench(report.call.at(point), options.seed, options.approx)
    bench.take_gradients()
    if reference is None:
        return Differences(bench).judge()
    return Reference(bench, reference.at([wide(x) for x in point]), reference.fixed).judge()


def _probe(report: Report, bench: Bench) -> None:
    for name, probe in PROBES.items():
        if not report.options.runs(name):
            continue
        try:
            failures = list(probe(bench))
        except LayerError as error:
            if not is_refusal(error.error):
                report.raised(error, name)
                return
            report.not_checked[name] = f"the {error}"
            continue
        # Of several failures of one argument, the first stays.
        report.add([replace(found, finding=replace(found.finding, probe=name)) for found in reversed(failures)])
        if failures:
            return
        if name not in report.not_checked:
            report.probes.append(name)


def _second_order(report: Report, first: Bench, exact: Reference | None) -> None:
    """The same check, applied to the backward pass."""
    call: Call = GradientCall(report.call, first.cotangents)
    try:
        bench = Bench(call, report.options.seed + 1, first.approx, first.precision)
    except LayerError as error:
        raise LayerError("backward", error.error) from error.error
    bench.take_gradients()
    truth: Truth = Differences(bench)
    if exact:
        truth = Reference(bench, GradientCall(exact.call, widened(first.cotangents)), exact.fixed, with_forward=False)
    readings = [
        replace(
            found,
            key=found.key + SECOND_ORDER,
            finding=replace(found.finding, label=found.finding.label + SECOND_ORDER),
        )
        for found in truth.judge()
    ]
    report.add(readings)
    report.not_checked.update(bench.not_checked)
    if report.failures:
        report.bench, report.truth = bench, truth
