"""For a layer that spans processes: slow collectives, and ranks that should each hold the whole of a result."""

from dataclasses import replace
from functools import partial

from gradproof.checking import messages
from gradproof.checking.evidence import Reading
from gradproof.checking.layers.pytorch.adapter import TorchLayer
from gradproof.checking.layers.pytorch.running.call import Call
from gradproof.checking.layers.replicas import replicas
from gradproof.checking.numerics.tensors import differing
from gradproof.checking.probes.base import Baseline, Failures


def async_collectives(plain: Baseline) -> Failures:
    """A tensor of an asynchronous collective that is used before it is waited for."""
    if not all(x.is_cpu for x in plain.call.given):
        plain.not_checked["async_collectives"] = "on a GPU, a layer may wait through its streams"
        return
    seen = replicas()
    try:
        seen.defers = True
        run = plain.call.forward()
        outputs, gradients = [y.clone() for y in run.outputs], [g.clone() for g in run.backward(plain.cotangents)]
    finally:
        seen.defers = False
    when = "when an asynchronous collective delivers only at its wait()"
    yield from plain.same(when, "forward", outputs, plain.outputs)
    yield from plain.same_gradients(when, gradients)


def disagreements(plain: Baseline) -> list[Reading]:
    """The outputs, or else the gradients, in which some ranks are further from rank 0 than rounding explains.

    It is part of the rule for a pass, so it is not among the probes.
    """
    found: dict[str, dict[int, Reading]] = {}
    for rank in sorted(replicas().apart):
        theirs = plain.call.within(partial(replicas().showing, rank))
        for name, reading in _differences(plain, theirs, f"on rank {rank}, beside rank 0").items():
            found.setdefault(name, {})[rank] = reading
    return [
        # Neither copy is known to be the right one, so there is nothing to diagnose.
        replace(messages.disagreement(each[min(each)], name, list(each)), evidence=None)
        for name, each in found.items()
    ]


def _differences(plain: Baseline, theirs: Call, when: str) -> dict[str, Reading]:
    run, subject = theirs.forward(), replace(plain.subject, layer=TorchLayer(theirs))
    outputs, gradients = [y.clone() for y in run.outputs], [g.clone() for g in run.backward(plain.cotangents)]
    for k in differing(outputs, plain.outputs):
        for reading in plain.compared(subject, when, "forward", outputs, plain.outputs, (), [k]):
            return {subject.output_name(k): reading}
    apart = differing(gradients, plain.gradients)
    readings = plain.compared(subject, when, "gradient", gradients, plain.gradients, plain.cotangents, apart)
    return {reading.finding.label: reading for reading in readings}
