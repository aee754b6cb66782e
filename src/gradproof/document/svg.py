"""Pictures as SVG. The colours are legible on light and dark, since an image cannot see the page around it."""

import math
from html import escape
from itertools import groupby

from ..generated import MARK
from .model import printable
from .pictures import Axis, Heatmap, Panel, Plot

INK, CURVE = "#7d8590", "#2f81f7"
PANEL_WIDTH, PANEL_HEIGHT = 220, 170
LEFT, RIGHT, TOP, BOTTOM = 42, 210, 26, 146
"""The frame within a panel."""
PANELS_IN_A_ROW = 3

MAP_WIDTH, MAP_HEIGHT, LARGEST_CELL = 420, 240, 28
LEGEND_WIDTH, LEGEND_ROW = 150, 20
SHADES = (
    (1.0, "#7d859033", "within allowance"),
    (10.0, "#f2c744", "1 to 10 times over"),
    (1e3, "#f0883e", "10 to 1,000 times"),
    (math.inf, "#da3633", "more, or not finite"),
)


def inline(picture: Plot | Heatmap) -> str:
    """For HTML: one element for each panel, so that they wrap on a narrow screen."""
    if isinstance(picture, Heatmap):
        return _svg(*_heatmap(picture))
    return "".join(_svg(PANEL_WIDTH, PANEL_HEIGHT, _panel(picture.x, panel)) for panel in picture.panels)


def file(picture: Plot | Heatmap) -> str:
    drawing = _heatmap(picture) if isinstance(picture, Heatmap) else _grid(picture)
    namespace = ' xmlns="http://www.w3.org/2000/svg"'
    return f"<!-- {MARK}. Do not edit. -->\n{_svg(*drawing, namespace)}\n"


def _svg(width: int, height: int, body: str, attributes: str = "") -> str:
    return (
        f'<svg{attributes} width="{width}" height="{height}" viewBox="0 0 {width} {height}" '
        f'font-family="sans-serif" font-size="11" fill="{INK}">{body}</svg>'
    )


def _label(x: float, y: float, text: str, anchor: str = "middle", style: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}"{style}>{escape(printable(text))}</text>'


def _grid(plot: Plot) -> tuple[int, int, str]:
    rows = math.ceil(len(plot.panels) / PANELS_IN_A_ROW)
    columns = math.ceil(len(plot.panels) / rows)
    body = "\n".join(
        f'<g transform="translate({n % columns * PANEL_WIDTH} {n // columns * PANEL_HEIGHT})">'
        f"{_panel(plot.x, each)}</g>"
        for n, each in enumerate(plot.panels)
    )
    return columns * PANEL_WIDTH, rows * PANEL_HEIGHT, body


def _panel(axis: Axis, panel: Panel) -> str:
    def across(x: float) -> float:
        return round(LEFT + axis.fraction(x) * (RIGHT - LEFT), 1)

    def up(y: float) -> float:
        return round(BOTTOM - panel.y.fraction(y) * (BOTTOM - TOP), 1)

    grid = [f"M{across(x)} {TOP}V{BOTTOM}" for x in axis.ticks] + [f"M{LEFT} {up(y)}H{RIGHT}" for y in panel.y.ticks]
    curves = "".join("M" + "L".join(f"{across(x)} {up(y)}" for x, y in curve) for curve in panel.curves)
    return "".join(
        [
            _label((LEFT + RIGHT) / 2, TOP - 10, panel.title, style=' font-size="13" font-weight="600"'),
            f'<path d="{"".join(grid)}" stroke="{INK}" stroke-opacity=".3"/>',
            *(_label(across(x), BOTTOM + 15, f"{x:g}".replace("-", "−")) for x in axis.ticks),
            *(_label(LEFT - 6, up(y) + 4, f"{y:g}".replace("-", "−"), "end") for y in panel.y.ticks),
            f'<path d="{curves}" fill="none" stroke="{CURVE}" stroke-width="2" stroke-linejoin="round"/>',
            *(f'<circle cx="{across(x)}" cy="{up(y)}" r="3.5" fill="{CURVE}"/>' for x, y in panel.dots),
        ]
    )


def _heatmap(heatmap: Heatmap) -> tuple[int, int, str]:
    def shade(ratio: float) -> str:
        return next((colour for limit, colour, _ in SHADES if ratio <= limit), SHADES[-1][1])

    rows, columns = len(heatmap.cells), len(heatmap.cells[0])
    wide, high = (
        max(1, min(LARGEST_CELL, room // count)) for room, count in ((MAP_WIDTH, columns), (MAP_HEIGHT, rows))
    )
    shapes = []
    for row, cells in enumerate(heatmap.cells):
        left = 0
        for colour, run in groupby(map(shade, cells)):
            length = len(list(run)) * wide
            shapes.append(f'<rect x="{left}" y="{row * high}" width="{length}" height="{high}" fill="{colour}"/>')
            left += length
    legend = columns * wide + 16
    for row, (_, colour, meaning) in enumerate(SHADES):
        shapes.append(f'<rect x="{legend}" y="{row * LEGEND_ROW}" width="12" height="12" fill="{colour}"/>')
        shapes.append(_label(legend + 18, row * LEGEND_ROW + 10, meaning, "start"))
    body = f'<g shape-rendering="crispEdges">{"".join(shapes)}</g>'
    return columns * wide + LEGEND_WIDTH, max(rows * high, len(SHADES) * LEGEND_ROW), body
