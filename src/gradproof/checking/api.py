"""`check`: prepare the call, judge it, explain a failure, then publish and raise."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from gradproof import settings
from gradproof.checking.diagnose.api import Diagnosis
from gradproof.checking.judge import Report, judge
from gradproof.checking.layers.pytorch.against import as_formula, prepare_against
from gradproof.checking.layers.pytorch.names import name_of
from gradproof.checking.layers.pytorch.omissions import advice, left_out
from gradproof.checking.options import Options
from gradproof.errors import GradientError, Inconclusive, UsageError, explained
from gradproof.results import Result, publish


def check(
    layer: Callable[..., Any],
    /,
    *args: Any,
    against: Any = None,
    kwargs: Mapping[str, Any] | None = None,
    wrt: Sequence[Any] | None = None,
    order: int = 1,
    jvp: bool = False,
    probes: Sequence[str] | None = None,
    waive: Mapping[str, str] | None = None,
    approx: float | None = None,
    seed: int | None = None,
) -> Result:
    """Judge the gradients of `layer(*args, **kwargs)` at these values, in their own dtype, with no tolerances.

    The truth is finite differences of the layer, or `against`: a plain PyTorch function or module, or a formula.
    A wrong gradient or forward value raises `GradientError`, evidence too weak for a verdict `Inconclusive`, and a
    call that cannot be checked `UsageError`.

    >>> import torch
    >>> check(torch.tanh, torch.linspace(-2, 2, 5)).verdict
    'pass'
    """
    __tracebackhide__ = True
    formula = as_formula(against, kwargs)
    seed = settings.active.seed if seed is None else seed
    options = Options(formula or against, seed, order, jvp, probes, {} if waive is None else waive, approx or 0.0)
    with explained(name_of(layer)):
        call = prepare_against(options.against, formula, layer, args, kwargs, wrt)
        report = judge(call, options)
    if wrt is None and report.start:
        report.not_checked |= left_out(call, report.start.run, report.reference)
    result = explain(report) if report.failures else report.result
    if result.cause == "refused":
        detail = next(finding.detail for finding in result.findings.values() if finding.cause == "refused")
        with report.resumed():
            detail = detail.rstrip(".") + advice(call, args)
        raise UsageError(f"{result.layer} cannot be checked with these arguments: its {detail}") from report.error
    return conclude(result, report.error)


def explain(report: Report) -> Result:
    """The result of a failed report, with the likely cause where one is found."""
    result = report.result
    result.notes.extend(Diagnosis(report).lines())
    return result


def conclude(result: Result, error: Exception | None = None) -> Result:
    """Publish the result; return it if it is a pass, and raise it otherwise."""
    __tracebackhide__ = True
    publish(result)
    if result.passed:
        return result
    raise (GradientError if result.verdict == "fail" else Inconclusive)(result) from error
