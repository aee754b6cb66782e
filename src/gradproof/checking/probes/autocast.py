"""Mixed precision as training has it: the forward pass under autocast, and the backward pass outside."""

from functools import partial

import torch
from torch import Tensor

from gradproof.checking import messages
from gradproof.checking.layers.base import LayerError
from gradproof.checking.layers.pytorch.state.isolation import autocasting
from gradproof.checking.numerics.precision import precision_of
from gradproof.checking.numerics.tensors import Tensors, dtype_name, identical, typical, wide
from gradproof.checking.probes.base import Baseline, Failures

DTYPES = (torch.bfloat16, torch.float16)
REMEDY = "decorate it with torch.amp.custom_fwd and custom_bwd, and check it under autocast"


def autocast(plain: Baseline) -> Failures:
    """A path for mixed dtypes that is wrong, or a backward pass that assumes the dtype or the state of autocast."""
    if not plain.start.hand_written or plain.subject.precision.name == "float64":
        return
    kinds = set(filter(torch.amp.is_autocast_available, {x.device.type for x in (*plain.call.given, *plain.outputs)}))
    given = {torch.get_autocast_dtype(kind) for kind in kinds if torch.is_autocast_enabled(kind)}
    if given:
        gradients = plain.call.backward(plain.cotangents, within=lambda _: autocasting(dict.fromkeys(kinds)))
        yield from plain.same_gradients("with the backward pass outside autocast", gradients)
    for dtype in (each for each in DTYPES if each not in given):
        call = plain.call.within(partial(autocasting, dict.fromkeys(kinds, dtype)))
        when = f"under autocast to {dtype_name(dtype)}"
        try:
            with autocasting(dict.fromkeys(kinds)):
                run = call.forward()
                is_unaffected = _same_dtypes(run.outputs, plain.outputs) and all(
                    map(identical, run.outputs, plain.outputs)
                )
                if [y.shape for y in run.outputs] != [y.shape for y in plain.outputs]:
                    return
                gradients = run.backward(plain.cotangents)
                if is_unaffected and all(map(identical, gradients, plain.gradients)):
                    return
                suspects = [k for k, g in enumerate(gradients) if not _is_close(g, plain.gradients[k], dtype)]
                readings = plain.judge(call, suspects).values() if suspects else ()
        except LayerError as error:
            plain.not_checked["autocast"] = f"{when}, the {error}" + f"; to use it there, {REMEDY}" * (not given)
            continue
        for reading in readings:
            # Nobody asked for this precision, so only wrong mathematics counts.
            if reading.failed and reading.finding.fault != "accuracy":
                yield messages.prefixed(reading, when)
                return
            if not reading.passed:
                plain.not_checked["autocast"] = f"{when}, rounding hides whether {reading.finding.label} is right"


def _same_dtypes(ours: Tensors, theirs: Tensors) -> bool:
    return [y.dtype for y in ours] == [y.dtype for y in theirs]


def _is_close(got: Tensor, expected: Tensor, dtype: torch.dtype) -> bool:
    """Close enough to need no truth."""
    expected = wide(expected)
    return bool(
        ((wide(got) - expected).abs_() <= 2 * precision_of(dtype).outright * (expected.abs() + typical(expected))).all()
    )
