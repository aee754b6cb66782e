"""The same values, laid out otherwise in memory."""

from functools import partial

import torch
from torch import Tensor

from gradproof.checking.layers.base import LayerError
from gradproof.checking.layers.pytorch.running.call import overlaps
from gradproof.checking.layers.pytorch.running.layouts import Layout, Plan, arrange, layouts_of, offset_layout
from gradproof.checking.layers.pytorch.running.refusals import is_refusal
from gradproof.checking.numerics import policy
from gradproof.checking.numerics.tensors import Tensors, as_native, as_real
from gradproof.checking.probes.base import Baseline, Failures


def grad_output_layout(plain: Baseline) -> Failures:
    """Cotangents that are not contiguous, as slicing, transposing and `sum` send them."""
    tensors = [as_native(y, native) for y, native in zip(plain.outputs, plain.start.run.native, strict=True)]
    for plan in _plans(tensors, skip="offset" if all(plain.subject.finite) else ""):
        gradients = plain.call.backward(plain.cotangents, partial(arrange, plan))
        yield from plain.same_gradients(f"with a {_describe(plan)} cotangent", gradients)
    if not all(plain.subject.finite):
        return
    # A sum over all axes, and over the last.
    for axes in (slice(None), slice(-1, None))[: 2 if max(y.ndim for y in tensors) > 1 else 1]:
        spread = [
            v if v is None else as_real(_expanded(axes, 0, as_native(v, y)))
            for v, y in zip(plain.cotangents, tensors, strict=True)
        ]
        expected = [g.clone() for g in plain.call.backward(spread, lambda _, v: offset_layout(v).copy(v))]
        gradients = plain.call.backward(spread, partial(_expanded, axes))
        # The gradient of a sum may be all cancellation, of terms as large as those of the plain gradient.
        when = "with the stride-0 cotangent of a sum, beside an offset one"
        yield from plain.same(
            when, "gradient", gradients, expected, spread, lambda k: plain.tolerance(plain.gradients[k])
        )


def _expanded(axes: slice, position: int, tensor: Tensor) -> Tensor:
    shape = list(tensor.shape)
    shape[axes] = [min(size, 1) for size in shape[axes]]
    return tensor.as_strided(shape, tensor.stride()).clone(memory_format=torch.contiguous_format).expand(tensor.shape)


def input_layout(plain: Baseline) -> Failures:
    """Inputs that are transposed, strided, offset or channels-last."""
    call = plain.call
    tensors = [None if slot.captured else x for slot, x in zip(call.slots, call.given, strict=True)]
    plans, alone = _plans(tensors), False
    if expanded := {k: x for k, x in enumerate(tensors) if x is not None and x.layout == torch.strided and overlaps(x)}:
        plans.append({k: Layout("expanded", x.stride()) for k, x in expanded.items()})
    for plan in plans:
        when = "with " + ", ".join(f"{call.slots[k].name} {plan[k].name}" for k in list(plan)[: policy.MOST_SUBSETS])
        try:
            run = call.forward(arrange=partial(arrange, plan))
            if not plain.draws_the_same(run):
                plain.not_checked["input_layout"] = f"{when}, the layer draws other random numbers"
                continue
            yield from plain.same_pass(when, run)
        except LayerError as error:
            # A forward pass that raises has told its caller; it has not given a wrong gradient.
            if error.stage != "forward" and not is_refusal(error.error):
                raise
            plain.not_checked["input_layout"] = f"{when}, {error}"
            if len(plan) > 1 and not alone:
                alone = True
                singles = [(k, layout) for k, x in enumerate(tensors) if x is not None for layout in layouts_of(x)]
                plans += [{k: layout} for k, layout in singles]


def _plans(tensors: list[Tensor | None] | Tensors, skip: str = "") -> list[Plan]:
    """Layouts by position. Each tensor gets each of its layouts, mostly beside others that have a different one."""
    options = {
        k: found
        for k, x in enumerate(tensors)
        if x is not None and (found := [layout for layout in layouts_of(x) if layout.name != skip])
    }
    rounds = max(map(len, options.values()), default=0)
    plans = [{k: found[(turn + k) % len(found)] for k, found in options.items()} for turn in range(rounds)]
    # Kernels often have a path for arguments that share one dense layout.
    return plans + [{k: found[0] for k, found in options.items()}] * (len(options) > 1)


def _describe(plan: Plan) -> str:
    return " or ".join(dict.fromkeys(layout.name for layout in plan.values()))
