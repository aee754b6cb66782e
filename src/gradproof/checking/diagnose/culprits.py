"""Where in a whole model a wrong gradient arises."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from torch import nn

from gradproof.checking.judge import Report, judge
from gradproof.checking.layers.base import LayerError
from gradproof.checking.layers.pytorch.catching.intercept import Recording
from gradproof.checking.layers.pytorch.catching.saved import SavedCall
from gradproof.checking.layers.pytorch.preparing.prepare import prepare
from gradproof.checking.messages import where
from gradproof.errors import UsageError


def culprits(report: Report) -> list[str]:
    """The ops that fail alone, or else the wrong parameter that is nearest the loss."""
    start, failed = report.start, {reading.key for reading in report.failures}
    if not start or start.call is not report.call or report.call.bridge:
        return []
    is_one_op = len(start.run.nodes) <= len(start.hand_written) + len(start.run.leaves) and len(start.hand_written) == 1
    if start.hand_written and not is_one_op and (lines := list(_failing_ops(report))):
        return lines
    variables = zip(report.call.variables, start.run.leaves, strict=True)
    wrong = {id(leaf): k for k, (slot, leaf) in enumerate(variables) if slot.captured and slot.name in failed}
    uses = [
        (node._sequence_nr(), wrong[id(leaf)])
        for node in start.run.nodes
        for source, _ in node.next_functions
        if id(leaf := getattr(source, "variable", None)) in wrong
    ]
    if len(wrong) < 2 or not uses:
        return []
    return [f"the wrong gradient nearest the loss is {start.subject.label(max(uses)[1])}: look there, and just after"]


def _failing_ops(report: Report) -> Iterator[str]:
    assert report.start
    call = report.call
    recording = Recording(call.layer if isinstance(call.layer, nn.Module) else None)
    with report.resumed(), recording, suppress(LayerError):
        call.forward().backward(report.start.claim.cotangents)
    wrong: dict[object, list[SavedCall]] = {}
    for saved in (each for calls in recording.take() for each in calls):
        if _fails(saved, report):
            wrong.setdefault(saved.op, []).append(saved)
    for calls in wrong.values():
        yield f"the op at fault is {calls[0].op.name}, {where([each.path for each in calls], calls[0].op.place)}"


def _fails(saved: SavedCall, report: Report) -> bool:
    probes = [reading.finding.probe for reading in report.failures if reading.finding.probe]
    options = replace(report.options, against=None, order=1, jvp=False, batched=False, probes=probes)
    with suppress(UsageError), saved.setting():
        return bool(judge(prepare(saved.op.layer, saved.args, saved.kwargs), options).failures)
    return False
