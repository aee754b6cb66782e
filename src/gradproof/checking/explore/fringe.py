"""Draws that a correct layer may not have been written for: -inf, empty segments, slack, other calls, wild gates.

They are tried, but a failure there counts only if the layer and the truth both show that they take the draw.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

from torch import Tensor

from gradproof.checking.explore.caller import Caller, Glance, alike
from gradproof.checking.explore.choices import has_effect
from gradproof.checking.explore.draw import Draw
from gradproof.checking.explore.frozen import without_gradient
from gradproof.checking.explore.ranks import is_promised
from gradproof.checking.explore.segments import SLACK
from gradproof.checking.explore.signs import Collisions, Overflows, RankAware
from gradproof.checking.explore.sources import Floats, Source
from gradproof.checking.explore.switches import ABOUT_GRADIENT, Switches
from gradproof.checking.explore.values import MASKS, SHIFTED
from gradproof.checking.judge import Report
from gradproof.checking.numerics.tensors import all_finite
from gradproof.checking.options import Options
from gradproof.checking.probes import NAMES
from gradproof.checking.probes.memory import Poisoning
from gradproof.results import FORWARD

NAMES_LOGITS = re.compile(r"logit|score|log_?p", re.I)
NO_CHANCE = 8
"""So many entries are not all of one sign by chance."""
IN_PLACE = ("mutation", "backward_twice")
"""The probes that a flag such as `inplace` is meant to break."""
AT_INFINITY = ("first_call", "unwritten_memory")
"""The probes that leave the values as they are, and so can run at -inf."""
NEARLY_INFINITE = 1e4


def masked(draw: Draw) -> list[str]:
    """The tensors that have -inf put in."""
    return [name for name, kind in draw.kinds.items() if kind in MASKS]


def narrowed(options: Options, draw: Draw) -> Options:
    """What may be asked of the layer at this draw. At -inf, that is only the first derivative."""
    if any(isinstance(value, bool) for value in draw.switches.values()):
        options = replace(options, probes=[name for name in NAMES if options.runs(name) and name not in IN_PLACE])
    if masked(draw):
        options = replace(options, order=1, jvp=False, batched=False, probes=list(filter(options.runs, AT_INFINITY)))
    return options


def logits(caller: Caller, base: Draw, sources: Sequence[Source]) -> Iterator[str]:
    """The tensors for which -inf means "left out": their gradient depends on them, but only on their differences."""

    def gradients(name: str, kind: str) -> list[Tensor]:
        """Its own, or if it has none those of the others."""
        glance = caller.truth(replace(base.with_kinds({name: kind}), regions={**base.regions, name: ""}))
        found = glance.gradients if glance else {}
        return [found[name]] if name in found else list(found.values())

    for source in sources:
        name, is_real = source.name, isinstance(source, Floats) and not source.like.is_complex()
        if not is_real or base.regions.get(name, "negative") != "negative":
            continue
        if NAMES_LOGITS.search(name):
            yield name
        elif usual := gradients(name, "ordinary"):
            others = (gradients(name, kind) for kind in (SHIFTED, "wide"))
            same = (len(other) == len(usual) and all(map(alike, usual, other)) for other in others)
            if next(same) and not next(same):
                yield name


def _has_values(glance: Glance | None) -> bool:
    """Outputs of -inf are in order: they are the log-probabilities of what is left out."""
    return glance is not None and all(all_finite(y.to_dense().clamp(min=0)) for y in glance.outputs)


def complaint(caller: Caller, draw: Draw) -> str:
    """What shows that these values are not for this layer, if anything."""
    if not _has_values(caller.layer(draw, Poisoning())):
        return "the forward pass is not finite"
    if caller.options.against is not None:
        truth = caller.truth(draw)
        if not (truth and _has_values(truth) and not truth.error and all(map(all_finite, truth.gradients.values()))):
            return "the reference or its gradient is not finite"
    return ""


def excuse(caller: Caller, draw: Draw, report: Report) -> str:
    """Why a failure says nothing against the layer, if that is so."""
    wrong, error = {key for key, reading in report.readings.items() if reading.failed}, report.error
    sources = [source for source in caller.space.maker.sources if draw.kinds[source.name] in source.fringe]
    if sources:
        why = complaint(caller, draw) or _of_values(caller, draw, wrong, error)
        if why:
            return f"when {sources[0].name} {sources[0].phrase(draw.kinds[sources[0].name])}, {why}"
    if FORWARD not in wrong and (gates := _gates(caller)) and not _has_values(caller.layer(draw)):
        inside = replace(draw, regions={**draw.regions, **gates})
        if _has_values(caller.layer(inside)):
            return f"the forward pass overflows, but not while {' and '.join(gates)} is in the range of a gate"
    if draw.changes and (why := _of_changes(caller, draw, wrong, error)):
        return f"with {', '.join(draw.changes)}, {why}"
    if FORWARD in wrong or error or draw == caller.space.example or caller.space.request.inputs:
        return ""
    if report.start and report.start.hand_written and _overflows(caller, draw, report):
        return "values inside the forward pass are at the end of their range, and the gradient suffers from that alone"
    if _collides(caller, draw) and not (caller.space.example and _collides(caller, caller.space.example)):
        return "a repeated index writes two values to one place, which torch leaves undefined"
    return ""


def _overflows(caller: Caller, draw: Draw, report: Report) -> bool:
    """Whether the values are past the range of the forward pass itself, and of the reference in the same dtypes."""
    if not (caller.shows(draw, Overflows()) and caller.shows(draw, Overflows(), caller.options.against)):
        return False
    gradients = glance.gradients if (glance := caller.layer(draw)) else {}
    lost = {name for name, gradient in gradients.items() if not all_finite(gradient)}
    return all(each.key in lost or each.finding.fault == "accuracy" for each in report.failures)


def _collides(caller: Caller, draw: Draw) -> bool:
    has_indices = not all(source.like.is_floating_point() for source in caller.space.maker.sources)
    return has_indices and caller.shows(draw, Collisions(), caller.options.against)


def _gates(caller: Caller) -> dict[str, str]:
    """The tensors that the example keeps in a gate's range, each with that range. A scan blows up outside it."""
    floats = [each for each in caller.space.maker.sources if isinstance(each, Floats)]
    floats = [each for each in floats if each.like.numel() >= NO_CHANCE and each.range[0] < each.range[1]]
    return {each.name: region for each in floats for region in ("negative", "from 0 to 1") if region in each.regions}


def _of_values(caller: Caller, draw: Draw, wrong: set[str], error: Exception | None) -> str:
    if SLACK in draw.kinds.values() and (error or FORWARD in wrong):
        return "the layer raises or gives other values, so it may ask that the offsets cover the data"
    # Autograd too gives NaN for the temperature of masked logits, and behind an infinite output. So there only a
    # reference can ask for better.
    if masked(draw) and caller.options.against is None:
        glance = caller.layer(draw)
        is_finite = glance and all(map(all_finite, glance.outputs))
        is_nan = glance and not all(map(all_finite, glance.gradients.values()))
        if is_nan and (wrong.isdisjoint(masked(draw)) or not is_finite):
            return "the backward pass meets 0 times infinity"
        near = caller.clamped(draw, -NEARLY_INFINITE)
        if is_nan and glance and near and not all(map(alike, glance.outputs, near.outputs)):
            return 'the outputs are not those of values far below zero, so -inf does not mean "left out"'
    return ""


def _of_changes(caller: Caller, draw: Draw, wrong: set[str], error: Exception | None) -> str:
    if isinstance(error, AssertionError):
        return f"the backward pass asserts: {error}"
    if (draw.choices or draw.rank) and FORWARD in wrong:
        return "the layer's values are not the reference's"
    if draw.choices and error and not has_effect(caller, draw):
        return "the backward pass raises, and the forward pass ignores the option"
    if draw.trained and wrong <= without_gradient(caller, draw):
        return "it gets no gradient, as a constant would"
    is_unasked = draw.rank and not is_promised(draw.rank, caller.space.request.shapes)
    if is_unasked and (error or not caller.shows(draw, RankAware())):
        fault = "the backward pass raises" if error else "a gradient is wrong"
        return f"{fault}; if the layer is meant for any number of axes, put ... in shapes="
    return _of_switches(caller, draw, wrong) if draw.switches else ""


def _of_switches(caller: Caller, draw: Draw, wrong: set[str]) -> str:
    if caller.options.against is None:
        return ""
    if (truth := caller.truth(draw)) is None:
        return "the reference raises"
    known = Switches(caller, draw).all
    for name in (name for name in draw.switches if known[name].is_flag):
        if FORWARD in wrong or ABOUT_GRADIENT.search(known[name].label):
            usual = caller.truth(draw.with_switches({key: v for key, v in draw.switches.items() if key != name}))
            if usual is not None and usual.equals(truth):
                return f"the layer differs from the reference, which ignores {name}"
    return ""
