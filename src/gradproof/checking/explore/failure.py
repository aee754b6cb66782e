"""The result of a search that found a failure: where, when, why, and how to see it again."""

import ast
import inspect
import linecache
import traceback
from collections.abc import Mapping, Sequence
from dataclasses import replace
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradproof.checking.api import explain
from gradproof.checking.diagnose.api import Diagnosis
from gradproof.checking.explore.choices import Choices
from gradproof.checking.explore.conditions import conditions
from gradproof.checking.explore.draw import Draw
from gradproof.checking.explore.ranks import RANKS
from gradproof.checking.explore.search import Search
from gradproof.checking.explore.shrink import Shrinker
from gradproof.checking.explore.sources import RANGE, Outside
from gradproof.checking.explore.spaces import Setting, Space
from gradproof.checking.explore.switches import Switches
from gradproof.checking.explore.trials import Runner
from gradproof.checking.explore.values import REGIONS
from gradproof.checking.layers.base import Bridge
from gradproof.checking.layers.pytorch.preparing.prepare import LayerCall
from gradproof.checking.layers.pytorch.values.names import name_of
from gradproof.checking.layers.replicas import Breakdown
from gradproof.checking.numerics.tensors import dtype_name, is_inexact, shortest
from gradproof.errors import UsageError
from gradproof.results import Result

Outcome = tuple[Result, Exception | None]
OTHER_VALUES = 2
"""A region named by position has to be the same with this many other sets of values."""
MAX_RESEEDS = 8
"""Of the values tried for a draw at which no gradient vanishes."""
MAX_WRITTEN_OUT = 16
"""Tensors with more entries than this, all together, are replayed from their seed instead of being written out."""
MAX_SOURCE = 200
CHECK_OPTIONS = ("against", "order", "jvp", "batched", "probes", "waive", "approx", "seed")


class Spelling(NamedTuple):
    """The user's call of `explore`, as source text."""

    prefix: str
    """What stands before the function's name, such as "gp."."""
    layer: str
    args: list[str]
    options: dict[str, str]


def describe(search: Search, said: Spelling) -> Outcome:
    runner, failure = search.runner, search.failure
    assert failure and failure.result
    if isinstance(failure.error, Breakdown) and failure.error.is_final:  # Every other draw would now fail alike.
        draw = failure.draw
        with runner.caller.call(draw) as prepared:
            notes = [f"reproduce: {reproduce(said, runner.space, draw, prepared)}"]
        return replace(failure.result, sizes=draw.lengths, notes=notes, replay=draw.token), failure.error
    shrinker, correction = Shrinker(search, failure), list[str]()
    plain = shrinker.plainest()
    smallest = shrinker.smallest(plain)
    for draw in (smallest, plain, failure.draw):
        with runner.report(draw, shrinker.probed) as report:
            result, error = report.result, report.error
            call = reproduce(said, runner.space, draw, report.call)
        if report.failures:
            notes = list(conditions(shrinker, plain)) if draw is smallest else []
            causes, correction = _likely_causes(shrinker, plain, draw) if draw is smallest else ([], [])
            notes += causes
            break
    else:
        result, error, notes = failure.result, failure.error, ["it does not fail every time"]
    notes.append(f"reproduce: {call}")
    return replace(
        result, sizes=draw.lengths or result.sizes, notes=notes, correction=correction, replay=draw.token
    ), error


def _likely_causes(shrinker: Shrinker, plain: Draw, smallest: Draw) -> tuple[list[str], list[str]]:
    """With the right gradient. From the well-conditioned draw: at the smallest sizes, terms vanish or coincide."""

    lengths = () if plain.rank else shrinker.runner.maker.lengths

    def diagnosed(draw: Draw) -> Diagnosis:
        with shrinker.runner.report(draw, shrinker.probed) as report:
            return Diagnosis(report, draw.lengths, lengths)

    if shrinker.probed or shrinker.runner.is_late:
        return [], []

    def shows(draw: Draw) -> bool:
        """A gradient that is zero throughout fails only at moved values, where there is nothing to diagnose."""
        glance = shrinker.runner.caller.layer(draw)
        is_seen = glance and all(g.any() for g in glance.gradients.values())
        return bool(is_seen and shrinker.runner.attempt(draw).faults & shrinker.failure.faults)

    plain = next(filter(shows, map(plain.reseeded, range(MAX_RESEEDS))), plain)
    with shrinker.runner.report(plain, shrinker.probed) as report:
        correction = (first := Diagnosis(report, plain.lengths, lengths)).correction()
    for step in range(1, OTHER_VALUES + 1):
        if first.has_places:
            first.confirm_places(diagnosed(plain.reseeded(step)))
    other = shrinker.other_size(plain) if first.has_factors else None
    lines = first.lines(diagnosed(other) if other else None)
    return lines + [f"(diagnosed at {plain})"] * bool(lines and plain.sizes != smallest.sizes), correction


def replayed(runners: Sequence[Runner], draw: Draw) -> Outcome:
    """The result of the one draw, in the first way of calling the layer that it takes."""
    problem = "replay is of another call: its sizes or tensors are not those of this one"
    for runner in runners:
        maker = runner.maker
        known = {each.name: each.every_kind for each in maker.sources}
        fits = draw.sizes.keys() == maker.axes.keys() and draw.kinds.keys() == known.keys()
        if not fits or any(kind not in known[name] for name, kind in draw.kinds.items()):
            continue
        frozen = {slot.name for slot in runner.space.frozen}
        if {*draw.regions.values()} - {*REGIONS, RANGE} or draw.rank not in ("", *RANKS) or {*draw.trained} - frozen:
            continue
        if not (Switches(runner.caller, draw).allows(draw) and Choices(runner.caller, draw).allows(draw)):
            continue
        try:
            with runner.report(draw, probed=True) as report:
                if report.result.cause != "refused":
                    result = explain(report) if report.failures else report.result
                    return replace(result, sizes=draw.lengths or result.sizes, replay=draw.token), report.error
                problem = f"the layer refuses the draw in replay: {report.error}"
        except Outside as outside:
            problem = f"the draw in replay cannot be made: {outside}"
    raise UsageError(problem)


def spelling(layer: Any, args: int, options: Mapping[str, Any]) -> Spelling:
    """From the caller's source if it can be read, else from the values. `options` are those that were given."""
    written = {name: _value(name, value) for name, value in options.items()}
    frames = (frame for frame, _ in traceback.walk_stack(None))
    call = _call_at(
        next((each for each in frames if not each.f_globals.get("__name__", "").startswith("gradproof.")), None)
    )
    if call is None or not call.args or isinstance(call.args[0], ast.Starred):
        return Spelling("gp.", _value("layer", layer), ["*args"] * bool(args), written)
    given = {word.arg: ast.unparse(word.value) for word in call.keywords if word.arg in written}
    written |= {str(name): text for name, text in given.items() if len(text) <= MAX_SOURCE or name == "inputs"}
    prefix = f"{ast.unparse(call.func.value)}." if isinstance(call.func, ast.Attribute) else "gp."
    return Spelling(prefix, ast.unparse(call.args[0]), list(map(ast.unparse, call.args[1:])), written)


def _call_at(frame: FrameType | None) -> ast.Call | None:
    if frame is None or (span := inspect.getframeinfo(frame, 0).positions) is None:
        return None
    try:
        tree = ast.parse("".join(linecache.getlines(frame.f_code.co_filename, frame.f_globals)))
    except SyntaxError:
        return None
    for node in ast.walk(tree):
        if isinstance(node, ast.Call) and (node.end_lineno, node.end_col_offset) == (span[1], span[3]):
            return node if ast.unparse(node.func).endswith(("explore", "prove")) else None
    return None


def _value(role: str, value: Any) -> str:
    if callable(value):
        name = name_of(value) + ".apply" * (getattr(value, "__name__", "") == "apply")
        return name if name.replace(".", "_").isidentifier() and not isinstance(value, torch.nn.Module) else role
    text = repr(value)
    return role if text.startswith("<") or "tensor(" in text else text


class _Text(str):
    __repr__ = str.__str__


def _literal(tensor: Tensor, requires_grad: bool, bridge: Bridge | None) -> _Text:
    if bridge:
        return _Text(bridge.literal(_numbers(tensor.tolist(), tensor.dtype), tensor.dtype))
    extras = f", device={str(tensor.device)!r}" * (tensor.device.type != "cpu") + ", requires_grad=True" * requires_grad
    return _Text(f"torch.tensor({_numbers(tensor.tolist(), tensor.dtype)}, dtype={tensor.dtype}{extras})")


def _numbers(values: Any, dtype: torch.dtype) -> str:
    if isinstance(values, list):
        return f"[{', '.join(_numbers(value, dtype) for value in values)}]"
    if isinstance(values, float):
        values = shortest(values, lambda short: torch.tensor(short, dtype=dtype).item())
    return repr(values)


def _is_writable(call: LayerCall) -> bool:
    """Whether the arguments are few and plain enough to be written out."""
    is_plain = all(isinstance(leaf, Tensor | int | float | str | None) for leaf in call.arguments.leaves)
    is_passed = len(call.arguments.slot_of) == len(call.slots) and not any(slot.captured for slot in call.slots)
    if call.sparse or not (is_plain and is_passed) or sum(x.numel() for x in call.given) > MAX_WRITTEN_OUT:
        return False
    if call.bridge and not all(call.bridge.has_dtype(x.dtype) for x in call.given if is_inexact(x)):
        return False
    return all(x.layout == torch.strided and x.is_contiguous() and x.numel() and x.isfinite().all() for x in call.given)


def reproduce(said: Spelling, space: Space, draw: Draw, call: LayerCall) -> str:
    """A call that gives the failure again when it is pasted in place of the user's."""
    function, setting = "check", space.setting
    if text := written_out(said, call):
        return text
    if draw == space.example and setting == Setting():
        options = {name: text for name, text in said.options.items() if name in (*CHECK_OPTIONS, "kwargs", "wrt")}
    else:
        function = "explore"
        options = {name: text for name, text in said.options.items() if name not in ("max_examples", "seconds")}
        if setting.dtype:
            options["dtypes"] = repr([dtype_name(setting.dtype) if call.bridge else setting.dtype])
        options |= {"devices": repr([str(setting.device)])} if setting.device else {}
        options["replay"] = repr(draw.token)
    return _call_text(said, function, said.args, options)


def written_out(said: Spelling, call: LayerCall) -> str | None:
    """A call of `check` with the arguments as literals, if they are few and plain."""
    if not _is_writable(call):
        return None
    literals: Any = [_literal(x, slot.varies, call.bridge) for x, slot in zip(call.given, call.slots, strict=True)]
    values, kwargs = call.arguments.fill(literals)
    options = {name: text for name, text in said.options.items() if name in CHECK_OPTIONS}
    if call.bridge and any(is_inexact(slot.tensor) and not slot.varies for slot in call.slots):
        options["wrt"] = repr([slot.name for slot in call.variables])
    return _call_text(said, "check", list(map(repr, values)), options | ({"kwargs": repr(kwargs)} if kwargs else {}))


def _call_text(said: Spelling, function: str, args: Sequence[str], options: Mapping[str, str]) -> str:
    keywords = [f"{name}={text}" for name, text in options.items()]
    return f"{said.prefix}{function}({', '.join([said.layer, *args, *keywords])})"
