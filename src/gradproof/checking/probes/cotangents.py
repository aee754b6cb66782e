"""Other cotangents than the usual: scaled, zero or absent."""

import torch

from gradproof.checking.numerics import policy
from gradproof.checking.numerics.precision import precision_of
from gradproof.checking.numerics.tensors import peak
from gradproof.checking.probes.base import Baseline, Failures


def grad_output_scale(plain: Baseline) -> Failures:
    """A backward pass that is not linear in its cotangent, or overflows under a loss scale."""
    precision, known = plain.subject.precision, plain.subject.precisions
    peaks = [plain.subject.scale, *map(peak, plain.gradients)]
    # float16 is the format that loss scales are for, and the only one whose range they can reach.
    is_narrow = precision.underflow >= precision_of(torch.float16).underflow or "float16" in map(str, known)
    dtypes = [torch.float16] * is_narrow + [x.dtype for x in (*plain.gradients, *plain.outputs)]
    most, loss_scale = min(torch.finfo(dtype).max for dtype in dtypes), policy.LOSS_SCALE
    while loss_scale > 1 and loss_scale * max(peaks) * policy.OVERFLOW_ROOM > most:
        loss_scale /= 2
    is_exact = not is_narrow and not precision.operand_eps
    for scale in (-loss_scale, policy.SMALL_SCALE, 0.0) if is_exact else (-loss_scale, 0.0):
        gradients = plain.call.backward([v if v is None else v * scale for v in plain.cotangents])
        when = f"with the cotangent times {scale:g}"
        if scale:
            when, unscaled = f"{when} and the gradient divided by it", [g / scale for g in gradients]
            if is_exact and plain.call.reusable:  # Powers of two change no rounding, short of underflow.
                yield from plain.unchanged_gradients(
                    when, unscaled, precision.underflow / precision.eps**2 / min(abs(scale), 1)
                )
            else:
                yield from plain.same_gradients(when, unscaled)
        elif any(g.count_nonzero() for g in gradients):
            offsets = [g + usual for g, usual in zip(gradients, plain.gradients, strict=True)]
            yield from plain.same_gradients("with a zero cotangent, whose gradient is added to the plain one", offsets)


def unused_outputs(plain: Baseline) -> Failures:
    """An output that is not used must count as one whose cotangent is zero."""
    used = [k for k, v in enumerate(plain.cotangents) if v is not None]
    for kept in plain.some(used):
        some = [v if k in kept else None for k, v in enumerate(plain.cotangents)]
        zeros = [v if v is None or k in kept else torch.zeros_like(v) for k, v in enumerate(plain.cotangents)]
        expected = [g.clone() for g in plain.call.backward(zeros)]
        when = f"when only {', '.join(plain.subject.output_name(k) for k in kept[: policy.MOST_SUBSETS])} is used"
        yield from plain.same(when, "gradient", plain.call.backward(some), expected, zeros)
