"""Other ways of calling a JAX function. Its arrays have no strides and are never written to, so they are few.

The plain call runs under `jit` if it can. Each probe reads its `program` from the node that the call left.
"""

from collections.abc import Callable
from functools import partial, wraps
from typing import Any

from gradproof.checking.evidence import Evidence
from gradproof.checking.layers.base import Bridge, LayerError, NoForwardMode
from gradproof.checking.layers.pytorch.running.call import Call
from gradproof.checking.messages import Wording
from gradproof.checking.numerics import policy
from gradproof.checking.numerics.tensors import as_real, differing, is_inexact, peak
from gradproof.checking.probes import batching, cotangents, graphs
from gradproof.checking.probes.base import Baseline, Failures
from gradproof.checking.verdicts.tangents import judge_tangents

LEAKS = ("UnexpectedTracerError", "CustomVJPException", "CustomJVPException")
"""A rule that raises one of these under `jit` holds on to an argument. Others only need values."""


def _with_node(probe: Callable[[Baseline, Any], Failures]) -> Callable[[Baseline], Failures]:
    @wraps(probe)
    def run(plain: Baseline) -> Failures:
        for node in plain.start.hand_written:  # There is none if no output has a gradient.
            for failure in probe(plain, node):
                if _is_slight(failure.evidence) and node.program.may_iterate:
                    plain.not_checked[probe.__name__] = "it differs a little, as a solver that stops elsewhere does"
                else:
                    yield failure

    return run


def _is_slight(evidence: Evidence | None) -> bool:
    if evidence is None or evidence.expected is None:
        return False
    return peak(evidence.claimed - evidence.expected) <= policy.SOLVER_SHARE * peak(evidence.expected)


def _running(call: Call, variant: str) -> Call:
    assert isinstance(call.bridge, Bridge)
    return call.within(partial(call.bridge.running, variant))


@_with_node
def value_under_vjp(plain: Baseline, node: Any) -> Failures:
    """A rule has a forward pass of its own, and training sees only that one."""
    values = [as_real(y.detach()) for y in node.values if is_inexact(y)]
    when, apart = "under jax.vjp, beside the plain call", differing(values, plain.outputs)
    failures = list(plain.compared(plain.subject, when, "forward", values, plain.outputs, (), apart))
    if failures and differing(_running(plain.call, "repeated").forward().outputs, plain.outputs):
        failures = [Wording(plain.subject, "forward", 0).undecided("not repeatable")]
    yield from failures


@_with_node
def jit(plain: Baseline, node: Any) -> Failures:
    """Python code that takes another path when it has values than when it is traced."""
    if error := node.program.untraceable:
        plain.not_checked["jit"] = f"under it, the {LayerError('forward', error)}"
    elif error := node.pullback.untraceable:
        if type(error).__name__ in LEAKS:
            raise LayerError("backward", error)
        plain.not_checked["jit"] = f"under it, the {LayerError('backward', error)}"
    if node.program.traced:
        yield from plain.same_pass(
            "without jit, beside the same call under it", _running(plain.call, "eagerly").forward()
        )


@_with_node
def interleaved_calls(plain: Baseline, node: Any) -> Failures:
    """Residuals that are kept outside the rule, where a second call overwrites them."""
    try:
        run = _running(plain.call, "interleaved").forward()
    except LayerError:
        plain.not_checked["interleaved_calls"] = "the layer refuses other values than the given ones"
        return
    yield from plain.same_pass("with a second call between forward and backward", run)


@_with_node
def forward_mode(plain: Baseline, node: Any) -> Failures:
    """Reverse mode runs only the transpose of a `custom_jvp` rule, which leaves out what is not linear."""
    if node.program.has_forward_rule:
        try:
            readings = judge_tangents(plain.subject, plain.start.claim, None)
        except LayerError as error:
            if not isinstance(error.error, NoForwardMode):
                raise
            return
        yield from (reading for reading in readings if reading.failed)
        if not all(reading.passed or reading.failed for reading in readings):
            plain.not_checked["forward_mode"] = "the evidence is too weak; pass jvp=True"


@_with_node
def unused_outputs(plain: Baseline, node: Any) -> Failures:
    if node.program.may_see_zeros:
        yield from cotangents.unused_outputs(plain)


@_with_node
def partial_grads(plain: Baseline, node: Any) -> Failures:
    if node.program.may_see_zeros:
        yield from graphs.partial_grads(plain)


@_with_node
def vmap(plain: Baseline, node: Any) -> Failures:
    if not node.program.traced:
        plain.not_checked["vmap"] = "the function cannot be traced"
    elif node.program.may_batch_itself:
        yield from batching.vmap(plain)
