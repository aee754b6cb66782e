"""Plots of the definitions that are functions of one input, entry by entry."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import sympy
from sympy import Expr

from ...document.pictures import Axis, Panel, Plot, Point
from ..domains import Domain, domain
from ..emit.function import default_of
from ..emit.module import Emitter
from ..formula import Argument, Definition, Formula
from ..indices import fresh_name
from ..nodes import BATCH, Element, Index, Surrogate, element, names_in, rebuilt
from .estimators import is_random, moments, truthful

MAX_PLOTS = 6
HALF_WIDTH, NEAR_HALF_WIDTH, FARTHEST_KINK = 4, 2, 10
"""The window is 4 to each side; with kinks off zero it ends just past the outermost one, unless that is far away."""
SAMPLES = 801
JUMP, BEND = 0.02, 0.002
"""As shares of a panel's height: the least step that is a jump, and the most that a drawn curve may stray."""

_ENTRY = Index(BATCH.name, BATCH)


@dataclass(frozen=True)
class Graph:
    name: str
    variable: str
    fixed: dict[str, float]
    has_kinks: bool
    plot: Plot


def graphs(formula: Formula) -> Iterator[Graph]:
    """Of each output that is such a function, and of each surrogate that is one and no such output shows."""
    shown: set[str] = set()
    found = []
    for definition in reversed(formula.pruned().definitions):
        wanted = definition.name in formula.outputs or (definition.body.has(Surrogate) and definition.name not in shown)
        within = _unlooped(formula, definition) if definition.body.has(Surrogate) else formula
        if wanted and (flat := _entrywise(within, definition)):
            shown |= flat.defined.keys()
            found.append((within, definition, flat))
    return (_graph(*each) for each in reversed(found[:MAX_PLOTS]))


def _unlooped(formula: Formula, definition: Definition) -> Formula:
    """With the other definitions of recurrences as inputs, so that a spike is a function of its potential."""
    cut = [each for each in formula.definitions if each != definition and formula.recurrence_of(each.name)]
    arguments = (*formula.arguments, *(Argument(each.name, "input", each.sizes, each.axes) for each in cut))
    kept = tuple(each for each in formula.definitions if each not in cut)
    return replace(formula, arguments=arguments, definitions=kept, outputs=(definition.name,)) if cut else formula


def _entrywise(formula: Formula, definition: Definition) -> Formula | None:
    """What computes `definition`, over one flat axis and with its one varying input first; or None."""
    needed = formula.needed_by({definition.name})
    arguments = [each for each in formula.arguments if each.name in needed]
    varying = [each for each in arguments if each.sizes == definition.sizes and each.kind == "input"]
    others = [each for each in arguments if each not in varying]
    if len(varying) != 1 or any(each.kind == "index" or (each.sizes and each.kind != "noise") for each in others):
        return None
    definitions = [each for each in formula.definitions if each.name in needed]
    constants = {each.symbol for each in formula.constants}
    for each in definitions:
        entries = each.body.atoms(Element)
        rest = _flat(each.body).xreplace({_ENTRY: sympy.S.Zero})
        if any(entry.subscripts not in ((), each.indices) for entry in entries) or rest.has(Index):
            return None
        if not rest.free_symbols <= constants:
            return None
    return Formula(
        formula.name,
        tuple(
            Argument(each.name, "data" if each in others else "input", (BATCH,), (1,)) for each in (*varying, *others)
        ),
        tuple(Definition(each.name, (_ENTRY,), _flat(each.body), (1,)) for each in definitions),
        (definition.name,),
        formula.constants,
    )


def _flat(expr: Expr) -> Expr:
    return element(expr.name, (_ENTRY,)) if isinstance(expr, Element) else rebuilt(expr, _flat)


def _graph(formula: Formula, definition: Definition, flat: Formula) -> Graph:
    variable, *others = (each.name for each in flat.arguments)
    constants = {each.name: default_of(each) for each in formula.constants}
    fixed = {name: _typical(domain(formula, name, constants)) for name in others}
    bounds = domain(formula, variable, constants | fixed)
    axis = _window(bounds)
    kinks = [kink for kink in bounds.kinks if axis.low < kink < axis.high]
    # Rounded, the grid meets the kinks rather than passing them by a hair.
    grid = np.unique([*np.linspace(axis.low, axis.high, SAMPLES).round(9), *kinks])
    point = [grid, *(np.full_like(grid, fixed[name]) for name in others)]

    def run(of: Formula, function: str, *first: Any) -> Any:
        with np.errstate(all="ignore"):
            return Emitter(of).load("numpy")[function](*first, *point)

    true = truthful(flat)
    series = {"value": run(true, "forward"), "true derivative": run(true, "backward", np.ones_like(grid))[0]}
    if true != flat:
        series["declared derivative"] = run(flat, "backward", np.ones_like(grid))[0]
    if is_random(formula, definition.name):
        found = moments(formula, definition)
        for title, body in ("mean", found.mean), ("variance", found.variance):
            if body is not None and names_in(body) <= flat.arrays.keys():
                moment = Definition(fresh_name(title, flat.names), (_ENTRY,), _flat(body), (1,))
                extended = replace(flat, definitions=(*flat.definitions, moment), outputs=(moment.name,))
                series[title] = run(extended, "forward")
    panels = [_panel(title, grid, values, kinks) for title, values in series.items()]
    return Graph(definition.name, variable, fixed, bool(kinks), Plot(axis, panels))


def _typical(bounds: Domain) -> float:
    """A value for an argument that is held fixed: 1 if it may be that, and for noise a half."""
    if bounds.low < 1 < bounds.high:
        return 1.0
    if math.isfinite(bounds.high - bounds.low):
        return (bounds.low + bounds.high) / 2
    return bounds.low + 1 if math.isfinite(bounds.low) else bounds.high - 1


def _window(bounds: Domain) -> Axis:
    near = max((abs(kink) for kink in bounds.kinks if abs(kink) <= FARTHEST_KINK), default=0)
    half = max(NEAR_HALF_WIDTH, math.ceil(1.25 * near)) if near else HALF_WIDTH
    low, high = max(-half, bounds.low), min(half, bounds.high)
    if low >= high:
        width = max(half, abs(low) / 2, abs(high) / 2)
        low, high = (low, min(low + width, bounds.high)) if low >= half else (max(high - width, bounds.low), high)
    return Axis(low, high) if high - low > 1e-6 * max(1, abs(low)) else Axis(-half, half)


def _panel(title: str, xs: Any, ys: Any, kinks: Sequence[float]) -> Panel:
    axis = _heights(ys[np.abs(ys) < 1e100])
    height = axis.high - axis.low
    visible = (ys >= axis.low) & (ys <= axis.high)
    steps = np.abs(np.diff(np.where(visible, ys, np.nan)))
    # A steep stretch has steep neighbours. A jump has at most one, where the value at a kink lies between.
    padded = np.pad(steps, 1, mode="reflect")
    breaks = np.isnan(steps) | ((steps > JUMP * height) & (steps > 4 * np.fmin(padded[:-2], padded[2:])))
    points = list(zip(xs.tolist(), ys.tolist(), strict=True))
    runs = np.split(np.arange(len(xs)), np.flatnonzero(breaks) + 1)
    curves = [_thinned(points[run[0] : run[-1] + 1], BEND * height) for run in runs if len(run) > 1]
    beside = np.pad(breaks, (1, 0)) | np.pad(breaks, (0, 1))
    dots = [points[n] for n in np.flatnonzero(beside & visible & np.isin(xs, kinks))]
    # Only a few steps of a staircase are known as kinks, and dots on those alone would single them out.
    return Panel(title, axis, curves, dots if len(dots) >= len(curves) - 1 else [])


def _heights(values: Any) -> Axis:
    """The range of the values with a margin, but not so far up a pole that the rest is flat."""
    low, lower, upper, high = np.percentile(values, [0, 3, 97, 100]).tolist() if len(values) else [0.0] * 4
    if upper > lower and high - low > 5 * (upper - lower):
        low, high = lower, upper
    margin = (high - low) / 8 if high - low > 1e-9 * max(1, abs(high)) else 1.25 * max(1, abs(high))
    return Axis(low - margin, high + margin)


def _thinned(points: Sequence[Point], tolerance: float) -> list[Point]:
    """Without the points that a chord passes closely enough."""
    xs, ys = np.array(points).T
    gaps = np.abs(ys - np.interp(xs, xs[[0, -1]], ys[[0, -1]]))
    if gaps.max() <= tolerance:
        return [points[0], points[-1]]
    middle = int(gaps.argmax())
    return _thinned(points[: middle + 1], tolerance)[:-1] + _thinned(points[middle:], tolerance)
