"""`check`: prepare the call, judge it, explain a failure, then publish and raise."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Concatenate, ParamSpec

from gradproof import attempts, settings
from gradproof.checking.diagnose.api import Diagnosis
from gradproof.checking.diagnose.culprits import culprits
from gradproof.checking.judge import Report, judge
from gradproof.checking.layers.jax.entry import Given, in_tensors
from gradproof.checking.layers.pytorch.catching import intercept
from gradproof.checking.layers.pytorch.preparing.against import as_formula, prepare_against
from gradproof.checking.layers.pytorch.preparing.omissions import advice, left_out
from gradproof.checking.layers.pytorch.values.names import identity_of, name_of
from gradproof.checking.options import Options
from gradproof.errors import GradientError, Inconclusive, UsageError, explained
from gradproof.results import Result, publish

P = ParamSpec("P")


def attempted(checker: Callable[Concatenate[Any, P], Result]) -> Callable[Concatenate[Any, P], Result]:
    """Let a gate know of each call, however it ends."""

    @functools.wraps(checker)
    def announced(layer: Any, /, *args: P.args, **options: P.kwargs) -> Result:
        __tracebackhide__ = True
        if not attempts.on_error and not intercept.recordings:
            return checker(layer, *args, **options)
        with attempts.attempt(name_of(layer), identity_of(layer)):
            return checker(layer, *args, **options)

    return announced


@attempted
def check(
    layer: Callable[..., Any],
    /,
    *args: Any,
    against: Any = None,
    kwargs: Mapping[str, Any] | None = None,
    wrt: Sequence[Any] | None = None,
    order: int = 1,
    jvp: bool = False,
    batched: bool = False,
    probes: Sequence[str] | None = None,
    waive: Mapping[str, str] | None = None,
    approx: float | None = None,
    seed: int | None = None,
) -> Result:
    """Judge the gradients of `layer(*args, **kwargs)` at these values, in their own dtype, with no tolerances.

    The truth is the layer's own forward pass, or `against`: a plain function or module, or a formula.
    A wrong gradient or forward value raises `GradientError`, evidence too weak for a verdict `Inconclusive`, and a
    call that cannot be checked `UsageError`.

    >>> import torch
    >>> check(torch.tanh, torch.linspace(-2, 2, 5)).verdict
    'pass'
    """
    __tracebackhide__ = True
    formula = as_formula(against, kwargs)
    seed = settings.active.seed if seed is None else seed
    options = Options(
        formula or against, seed, order, jvp, probes, {} if waive is None else waive, approx or 0.0, batched
    )
    result, report = examine(layer, args, kwargs, wrt, options)
    return conclude(result, report.error)


def examine(
    layer: Any, args: Sequence[Any], kwargs: Mapping[str, Any] | None, wrt: Sequence[Any] | None, options: Options
) -> tuple[Result, Report]:
    """The result, and the live objects behind it."""
    with explained(name_of(layer)):
        layer, args, kwargs, wrt = in_tensors(Given(layer, args, kwargs, wrt), options.against is not None)
        call = prepare_against(options.against, as_formula(options.against), layer, args, kwargs, wrt)
        report = judge(call, options)
    if wrt is None and report.start:
        report.not_checked |= left_out(call, report.start.run, report.reference)
    result = explain(report) if report.failures else report.result
    if result.cause == "refused":
        detail = next(finding.detail for finding in result.findings.values() if finding.cause == "refused")
        with report.resumed():
            detail = detail.rstrip(".") + advice(call, args)
        raise UsageError(f"{result.layer} cannot be checked with these arguments: its {detail}") from report.error
    return result, report


def explain(report: Report) -> Result:
    """The result of a failed report, with the likely cause where one is found."""
    result = report.result
    diagnosis = Diagnosis(report)
    return replace(
        result, notes=[*result.notes, *culprits(report), *diagnosis.lines()], correction=diagnosis.correction()
    )


def conclude(result: Result, error: Exception | None = None) -> Result:
    """Publish the result; return it if it is a pass, and raise it otherwise."""
    __tracebackhide__ = True
    publish(result)
    if result.passed:
        return result
    raise (GradientError if result.verdict == "fail" else Inconclusive)(result) from error
