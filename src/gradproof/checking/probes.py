"""Probes: other ways of calling the layer, each of which must give the gradient that the plain call gave.

A probe is a generator of failures. To add one, write it here under `@probe`.
"""

import dis
import re
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from gradproof.checking.bench import Bench, Kind
from gradproof.checking.call import Call, LayerError, Pass, WrongShape, overlaps
from gradproof.checking.evidence import Reading
from gradproof.checking.layouts import Layout, layouts_of, offset_layout
from gradproof.checking.precision import OVERFLOW_ROOM
from gradproof.checking.tensors import Cotangents, Tensors, as_native, as_real, identical, peak
from gradproof.results import FORWARD, Finding

Failures = Iterator[Reading]
PROBES: dict[str, Callable[[Bench], Failures]] = {}

LOSS_SCALE, SMALL_SCALE = 2.0**16, 2.0**-24
MAX_SUBSETS = 4
"""Of more inputs or outputs than this, a sample is singled out, so that the cost stays bounded."""
REFUSAL = re.compile(r"not (yet |currently )?(implemented|supported)|unsupported|(must|to) be contiguous", re.I)


def probe(function: Callable[[Bench], Failures]) -> Callable[[Bench], Failures]:
    PROBES[function.__name__] = function
    return function


def is_refusal(error: Exception) -> bool:
    """Whether the layer declined on purpose, with `raise` or `assert`, rather than tripped."""
    if isinstance(error, WrongShape):
        return False
    if isinstance(error, NotImplementedError) or REFUSAL.search(str(error)):
        return True
    trace = error.__traceback__
    while trace and trace.tb_next:
        trace = trace.tb_next
    return trace is not None and dis.opname[trace.tb_frame.f_code.co_code[trace.tb_lasti]] == "RAISE_VARARGS"


def _differences(
    bench: Bench, when: str, kind: Kind, got: Tensors, expected: Tensors, seeds: Cotangents = ()
) -> Failures:
    if bench.is_same(got, expected, bench.gradients if kind == "gradient" else bench.outputs):
        return
    if [tensor.shape for tensor in got] != [tensor.shape for tensor in expected]:
        yield Reading(FORWARD, Finding(FORWARD, "fail", f"{when}: the outputs change shape"))
        return
    quantity = Call.gradients if kind == "gradient" else Call.values
    for index, comparison in enumerate(bench.compare_with_itself(got, expected, quantity, seeds)):
        if not comparison.agrees:
            reading = bench.wrong(comparison, kind, index, seeds)
            yield replace(reading, finding=replace(reading.finding, detail=f"{when}: {reading.finding.detail}"))


def _changed(bench: Bench, when: str, gradients: Tensors, frozen: Collection[int] = ()) -> Failures:
    got = [bench.gradients[k] if k in frozen else g for k, g in enumerate(gradients)]
    return _differences(bench, when, "gradient", got, bench.gradients, bench.cotangents)


def _sample(bench: Bench, items: list[int]) -> list[int]:
    return items if len(items) <= MAX_SUBSETS else sorted(bench.draws.random.sample(items, MAX_SUBSETS))


def _written(key: str, label: str, what: str, advice: str) -> Reading:
    return Reading(key, Finding(label, "fail", advice, summary=f"{what} is overwritten"))


@probe
def mutation(bench: Bench) -> Failures:
    """Undeclared writes. Values are compared, because kernels skip the version counter."""
    if not bench.writes:
        return
    call, advice = bench.call, "other users of it now see wrong values; write to a copy, or declare ctx.mark_dirty"
    call.takes_leaves = False  # A declared write shows in the node of our copy.
    run = call.forward()
    after_forward = [x.detach().clone() for x in run.fed]
    run.backward(bench.cotangents)
    for position, (slot, given, after) in enumerate(zip(call.slots, call.given, after_forward, strict=True)):
        if given.layout != torch.strided:
            continue
        fed = run.fed[position]
        in_forward = not identical(after, given) and not _is_declared(bench, run, position)
        if in_forward or not identical(fed.detach(), after):
            yield _written(slot.name, slot.name, slot.name, advice)
    for index, (sent, cotangent) in enumerate(zip(run.sent, bench.cotangents, strict=True)):
        if sent is not None and cotangent is not None and not identical(as_real(sent), cotangent):
            name = f"d{bench.output_name(index)}"
            yield _written(name, name, f"the cotangent {name}", "autograd may pass it to other nodes; write to a copy")


def _is_declared(bench: Bench, run: Pass, position: int) -> bool:
    """Whether autograd was told of a write in the forward pass, or the tensor is only a running statistic."""
    fed, slot = run.fed[position], bench.call.slots[position]
    if slot.varies and not slot.captured:
        # A declared write puts its own node in place of that of our copy.
        return fed.grad_fn is not None and fed.grad_fn.name() not in (
            "CloneBackward0",
            "torch::autograd::CopyBackwards",
        )
    if fed._version != run.versions[position]:
        return True
    written = fed.detach()
    again = bench.call.forward(arrange=lambda k, x: written.clone() if k == position else x.clone())
    return not slot.varies and fed.is_floating_point() and all(map(identical, again.outputs, bench.outputs))


@probe
def backward_twice(bench: Bench) -> Failures:
    """Saved tensors that the first backward pass consumes."""
    if isinstance(bench.second, LayerError):
        raise bench.second
    assert bench.second is not None
    if not bench.reusable:
        yield from _changed(bench, "in a second backward pass", bench.second)


@probe
def grad_output_layout(bench: Bench) -> Failures:
    """Cotangents that are not contiguous, as slicing, transposing and `sum` send them."""
    tensors = [as_native(y, native) for y, native in zip(bench.outputs, bench.first.native, strict=True)]
    for plan in _plans(tensors, skip="offset" if all(bench.finite) else ""):
        gradients = bench.backward(bench.cotangents, partial(_arrange, plan))
        yield from _changed(bench, f"with a {_describe(plan)} cotangent", gradients)
    if not all(bench.finite):
        return
    # A sum over all axes, and over the last.
    for axes in (slice(None), slice(-1, None))[: 2 if max(y.ndim for y in tensors) > 1 else 1]:
        spread = [
            v if v is None else as_real(_expanded(axes, 0, as_native(v, y)))
            for v, y in zip(bench.cotangents, tensors, strict=True)
        ]
        expected = [g.clone() for g in bench.backward(spread, lambda _, v: offset_layout(v).copy(v))]
        gradients = bench.backward(spread, partial(_expanded, axes))
        yield from _differences(
            bench, "with the stride-0 cotangent of a sum, beside an offset one", "gradient", gradients, expected, spread
        )


def _expanded(axes: slice, position: int, tensor: Tensor) -> Tensor:
    shape = list(tensor.shape)
    shape[axes] = [min(size, 1) for size in shape[axes]]
    return tensor.as_strided(shape, tensor.stride()).clone(memory_format=torch.contiguous_format).expand(tensor.shape)


Plan = dict[int, Layout]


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


def _arrange(plan: Plan, position: int, tensor: Tensor) -> Tensor:
    return plan[position].copy(tensor) if position in plan else tensor.clone()


def _describe(plan: Plan) -> str:
    return " or ".join(dict.fromkeys(layout.name for layout in plan.values()))


@probe
def grad_output_scale(bench: Bench) -> Failures:
    """A backward pass that is not linear in its cotangent, or overflows under a loss scale."""
    precision = bench.precision
    peaks = [1.0, *map(peak, bench.gradients)]
    largest, smallest = max(peaks), min(filter(None, peaks))
    loss_scale = LOSS_SCALE
    while loss_scale > 1 and loss_scale * largest * OVERFLOW_ROOM > precision.max:
        loss_scale /= 2
    # Powers of two change no rounding, short of underflow.
    underflows = smallest * SMALL_SCALE * precision.eps**2 < precision.tiny
    for scale in (-loss_scale, 0.0) if underflows else (-loss_scale, SMALL_SCALE, 0.0):
        gradients = bench.backward([v if v is None else v * scale for v in bench.cotangents])
        when = f"with the cotangent times {scale:g}"
        if scale:
            yield from _changed(bench, f"{when} and the gradient divided by it", [g / scale for g in gradients])
        elif any(g.count_nonzero() for g in gradients):
            offsets = [g + plain for g, plain in zip(gradients, bench.gradients, strict=True)]
            yield from _changed(bench, "with a zero cotangent, whose gradient is added to the plain one", offsets)


@probe
def unused_outputs(bench: Bench) -> Failures:
    """An output that is not used must count as one whose cotangent is zero."""
    used = [k for k, v in enumerate(bench.cotangents) if v is not None]
    for kept in _subsets(bench, used):
        some = [v if k in kept else None for k, v in enumerate(bench.cotangents)]
        zeros = [v if v is None or k in kept else torch.zeros_like(v) for k, v in enumerate(bench.cotangents)]
        expected = [g.clone() for g in bench.backward(zeros)]
        when = f"when only {', '.join(bench.output_name(k) for k in kept[:MAX_SUBSETS])} is used"
        yield from _differences(bench, when, "gradient", bench.backward(some), expected, zeros)


def _subsets(bench: Bench, items: list[int]) -> list[list[int]]:
    """Each item alone, and all but each."""
    chosen = _sample(bench, items) if len(items) > 1 else []
    return [[k] for k in chosen] + [[j for j in items if j != k] for k in chosen if len(items) > 2]


@probe
def partial_grads(bench: Bench) -> Failures:
    """Gradients that go wrong when other inputs are frozen."""
    everything = list(range(len(bench.gradients)))
    for kept in _subsets(bench, everything):
        frozen = [k for k in everything if k not in kept]
        run = bench.call.forward(frozen=frozen)
        when = f"with {', '.join(bench.call.variables[k].name for k in frozen[:MAX_SUBSETS])} frozen"
        yield from _differences(bench, when, "forward", run.outputs, bench.outputs)
        yield from _changed(bench, when, run.backward(bench.cotangents), frozen)


@probe
def input_layout(bench: Bench) -> Failures:
    """Inputs that are transposed, strided, offset or channels-last."""
    call = bench.call
    tensors = [None if slot.captured else x for slot, x in zip(call.slots, call.given, strict=True)]
    plans, alone = _plans(tensors), False
    if expanded := {k: x for k, x in enumerate(tensors) if x is not None and x.layout == torch.strided and overlaps(x)}:
        plans.append({k: Layout("expanded", x.stride(), 0) for k, x in expanded.items()})
    for plan in plans:
        when = "with " + ", ".join(f"{call.slots[k].name} {plan[k].name}" for k in list(plan)[:MAX_SUBSETS])
        try:
            run = call.forward(arrange=partial(_arrange, plan))
            if call.state.is_random and not all(map(identical, run.outputs, bench.outputs)):
                bench.not_checked["input_layout"] = f"{when}, the layer draws other random numbers"
                continue
            yield from _differences(bench, when, "forward", run.outputs, bench.outputs)
            yield from _changed(bench, when, run.backward(bench.cotangents))
        except LayerError as error:
            # A forward pass that raises has told its caller; it has not given a wrong gradient.
            if error.stage != "forward" and not is_refusal(error.error):
                raise
            bench.not_checked["input_layout"] = f"{when}, {error}"
            if len(plan) > 1 and not alone:
                alone = True
                singles = [(k, layout) for k, x in enumerate(tensors) if x is not None for layout in layouts_of(x)]
                plans += [{k: layout} for k, layout in singles]


@probe
def interleaved_calls(bench: Bench) -> Failures:
    """State or buffers that calls share, or that outlive an update of the weights."""
    call = bench.call
    run = call.forward()
    other = _other_pass(bench)
    when = "with a second call between forward and backward"
    yield from _differences(bench, when, "forward", run.outputs, bench.outputs)
    gradients = run.backward(bench.cotangents)
    yield from _changed(bench, when, gradients)
    if other and _run_backward(bench, other):
        yield from _changed(bench, "after the backward pass of a second call", gradients)
    has_weights = any(slot.captured for slot in call.variables)
    yield from _after_update(bench, None if has_weights else other)
    yield from _with_new_weights(bench)


def _run_backward(bench: Bench, run: Pass) -> bool:
    """Finish a pass at other values. It is not judged, so it may fail."""
    if [y.shape for y in run.outputs] != [y.shape for y in bench.outputs]:
        return False
    try:
        run.backward(bench.cotangents)
    except LayerError:
        return False
    return True


def _other_pass(bench: Bench) -> Pass | None:
    """A pass with the same weights and other inputs: the given ones shuffled, or failing that, only scaled."""
    call = bench.call
    for shift in (1, 0):
        pairs = zip(call.variables, call.point, strict=True)
        point = [x if slot.captured else x.roll(shift).mul_(0.75) for slot, x in pairs]
        try:
            return call.forward(point, draw=1, follow_on=True)
        except LayerError:
            continue
    bench.not_checked["interleaved_calls"] = "the layer refuses other values than the given ones"
    return None


def _after_update(bench: Bench, before: Pass | None) -> Failures:
    """After a pass at other values, update its tensors in place to the given ones, as an optimiser would."""
    call = bench.call
    if before is None:
        try:
            before = call.forward([x * 0.75 for x in call.point])
        except LayerError:
            return
        _run_backward(bench, before)
    if [x._version for x in before.fed] != before.versions:
        return  # The layer works in place, so its arguments are not weights.
    with torch.no_grad():
        for fed, given in zip(before.fed, call.given, strict=True):
            fed.copy_(given)
    run, when = call.run(before.leaves, before.fed), "after an update in place"
    yield from _differences(bench, when, "forward", run.outputs, bench.outputs)
    yield from _changed(bench, when, run.backward(bench.cotangents))


def _with_new_weights(bench: Bench) -> Failures:
    """A cache that is filled once and never again agrees with itself, so only the truth can show that it is stale."""
    call = bench.call
    if not any(slot.captured for slot in call.variables) or all(
        type(module).__module__.startswith("torch.nn.") for module in call.state.modules
    ):
        return
    point = [x * 0.75 if slot.captured else x for slot, x in zip(call.variables, call.point, strict=True)]
    try:
        readings = bench.judge_at(point)
    except LayerError:
        return
    for found in readings:
        if found.failed:
            detail = f"after the parameters are updated to 0.75 of their values: {found.finding.detail}"
            yield Reading(found.key, replace(found.finding, detail=detail))
