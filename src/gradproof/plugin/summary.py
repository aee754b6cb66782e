"""A ledger in words: for the terminal, for a job summary, and as annotations."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path

from .. import github
from ..settings import Settings
from .ledger import Entry, Layer, Ledger

_HEADER = ("verdict", "layer", "checks", "margin", "time", "on")
_RIGHT_ALIGNED = ("checks", "margin", "time")
_COLOURS = {"pass": "green", "fail": "red", "error": "red"}
_NAMES_SHOWN = 6


def lines(ledger: Ledger, settings: Settings, *, gating: bool) -> Iterator[tuple[str, str]]:
    """Each line with its colour: what went wrong outside any test, the layers, what was left out, and the verdict."""
    for entry in _one_per_layer(ledger):
        if not entry.test:  # No test's report has shown it.
            yield from ((f"E   {_printable(line)}", "red") for line in str(entry.result).splitlines())
    layers = ledger.layers()
    rows = [_HEADER, *map(_row, layers)] if layers else []
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row, layer in zip(rows, [None, *layers], strict=False):
        cells = zip(_HEADER, row, widths, strict=True)
        text = "  ".join(
            cell.rjust(width) if name in _RIGHT_ALIGNED else cell.ljust(width) for name, cell, width in cells
        )
        yield text.rstrip(), _COLOURS.get(layer.verdict, "yellow") if layer else ""
    for note in notes(ledger):
        yield _printable(note), "yellow"
    if gating or ledger.problems:
        yield _printable(conclusion(ledger, settings)), _COLOURS.get(ledger.verdict, "yellow")


def markdown(ledger: Ledger, settings: Settings) -> str:
    parts = ["### gradproof", github.escape(conclusion(ledger, settings))]
    if layers := ledger.layers():
        rows = [_HEADER, ["---:" if name in _RIGHT_ALIGNED else "---" for name in _HEADER]]
        rows += [[github.escape(cell) for cell in _row(layer)] for layer in reversed(layers)]
        parts.append("\n".join(f"| {' | '.join(row)} |" for row in rows))
    for entry in _one_per_layer(ledger):
        # Indented code has no closing fence for a layer's name to imitate.
        parts += [f"In {github.escape(entry.test)}:", "\n".join(f"    {s}" for s in str(entry.result).splitlines())]
    parts.append("\n".join(f"- {github.escape(note)}" for note in notes(ledger)))
    return "\n\n".join(parts) + "\n"


def annotations(ledger: Ledger) -> Iterator[str]:
    for entry in _one_per_layer(ledger):
        title, file = f"gradproof: {entry.layer}", Path(entry.file) if entry.file else None
        stops = entry.test in ledger.stopped
        yield github.annotation("error" if stops else "warning", title, str(entry.result), file, entry.line)
    for problem in ledger.problems:
        yield github.annotation("error", "gradproof", problem)


def notes(ledger: Ledger) -> list[str]:
    """All that a reader could mistake for having passed. Layers with the same note share a line."""
    layers: dict[str, dict[str, None]] = defaultdict(dict)
    for entry in ledger.having("pass"):
        for kind, reasons in (("waived", entry.waived), ("not checked", entry.not_checked)):
            for name, why in reasons.items():
                layers[f"{kind}: {name}: {why}"][entry.layer] = None
    for entry in ledger.having("xfail"):
        layers[f"known not to pass: {entry.reason or 'no reason given'}"][entry.layer] = None
    for entry in ledger.having("caught"):
        layers["failed, but the test caught it; `gradproof check` would stop here"][entry.layer] = None
    for outcome, what in (("set aside", "inconclusive, set aside by tests"), ("expected", "raised as tests expected")):
        entries = [entry for entry in ledger.having("set aside", "expected") if entry.outcome == outcome]
        for entry in entries:
            layers[f"{what}: {counted(sum(each.checks for each in entries), 'check')}"][entry.layer] = None
    found = [f"{note} ({_some(list(names))})" for note, names in layers.items()]
    found += sorted(ledger.left_out)
    return found + [f"not run: {counted(count, 'test')}: {why}" for why, count in sorted(ledger.not_run.items())]


def conclusion(ledger: Ledger, settings: Settings) -> str:
    verdicts = Counter(layer.status for layer in ledger.layers())
    counts = ", ".join(f"{count} {verdict}" for verdict, count in verdicts.items())
    parts = [*ledger.problems, f"{counted(verdicts.total(), 'layer')}: {counts}" if verdicts else ""]
    if others := ledger.unexplained():
        parts.append(f"{counted(len(others), 'test')} failed without a verdict ({_some(others, 2)})")
    if ledger.not_run:
        parts.append(f"{counted(ledger.not_run.total(), 'test')} not run")
    if ledger.left_out:
        parts.append(f"{len(ledger.left_out)} more left out")
    state = {"pass": "PASSED", "fail": "FAILED", "error": "COULD NOT RUN", "inconclusive": "NOT PASSED"}[ledger.verdict]
    return f"Gate {state}: {'; '.join(filter(None, parts)) or 'no layers'} (seed {settings.seed}, {settings.effort})"


def _row(layer: Layer) -> tuple[str, ...]:
    margin = "-" if layer.margin is None else f"{layer.margin:.2g}"
    where = f"{', '.join(layer.dtypes)}; {', '.join(layer.devices)}".strip("; ,")
    return layer.status.upper(), _printable(layer.name), str(layer.checks), margin, f"{layer.seconds:.2f}s", where


def _one_per_layer(ledger: Ledger) -> list[Entry]:
    """A failure before an inconclusive result. GitHub shows only ten annotations of a kind."""
    first: dict[str, Entry] = {}
    for entry in [*ledger.having("fail"), *ledger.having("inconclusive")]:
        first.setdefault(entry.layer, entry)
    return list(first.values())


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"


def _some(names: list[str], shown: int = _NAMES_SHOWN) -> str:
    return ", ".join(names[:shown]) + (f" and {len(names) - shown} more" if len(names) > shown else "")


def _printable(text: str) -> str:
    """On one line, so that a name cannot start a line that a CI runner would obey."""
    return "".join(character if character.isprintable() else " " for character in text)
