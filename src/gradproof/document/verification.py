"""The verification page: what a run of checks found, and what it left out."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence

from ..results import Result, Verdict
from . import svg
from .html import page
from .markdown import markdown
from .model import Badge, Block, Bullets, Document, Figure, Heading, Inline, Listing, Paragraph, Table, Tone, say
from .pictures import Heatmap

TONES: dict[Verdict, Tone] = {"fail": "bad", "inconclusive": "unsure", "pass": "good"}
"""Worst first."""
MAX_DETAILED = 50
"""Failures and open results past this many keep their row in the table, without message or picture."""
NOTHING = "–"


def verification_files(
    results: Sequence[Result], environment: Mapping[str, str], not_run: Mapping[str, str] | None = None
) -> dict[str, str]:
    """The page as Markdown and as HTML, and the pictures that the Markdown refers to, by relative path.

    `environment` names versions and hardware. `not_run` says, for each thing that gave no result, why.
    """
    document = verification(results, environment, not_run or {})
    pictures = {figure.path: svg.file(figure.picture) for figure in document.figures}
    return {"verification.md": markdown(document), "verification.html": page(document), **pictures}


def verification(results: Sequence[Result], environment: Mapping[str, str], not_run: Mapping[str, str]) -> Document:
    results = sorted(results, key=_setting)
    blocks: list[Block] = [_summary(results, not_run), *_details(results)]
    if results:
        legend = (
            "Each row is the worst of its checks. The error is given as a multiple of its allowance, so a pass is at"
            " most 1. The resolution is the smallest relative error of a gradient that would have been seen."
        )
        blocks += [Heading(2, ["Results"]), Paragraph([legend]), _table(results)]
    blocks += [Heading(2, ["Not run"]), _omissions(results, not_run)]
    if environment:
        blocks += [Heading(2, ["Versions and hardware"]), Bullets([[f"{k}: {v}"] for k, v in environment.items()])]
    return Document("Verification", blocks)


def _setting(result: Result) -> tuple[str, str, str, str]:
    return result.layer, result.truth, result.dtype, result.device


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def _summary(results: Sequence[Result], not_run: Mapping[str, str]) -> Paragraph:
    if not results:
        return Paragraph([Badge("No check ran", "unsure"), ", so nothing is verified."])
    counts = Counter(result.verdict for result in results)
    badges = [Badge(f"{counts[verdict]} {verdict}", tone) for verdict, tone in TONES.items() if counts[verdict]]
    badges += [Badge("some not run", "unsure")] * bool(not_run)
    layers = _counted(len({result.layer for result in results}), "layer")
    return Paragraph(say("{} of {}: {}.", _counted(len(results), "check"), layers, badges))


def _table(results: Sequence[Result]) -> Table:
    groups = defaultdict(list)
    for result in results:
        groups[_setting(result)].append(result)
    rows: list[list[Inline]] = []
    for setting, group in groups.items():
        verdict = next(verdict for verdict in TONES if any(result.verdict == verdict for result in group))
        margin = _worst([result.margin for result in group if result.verdict == verdict], 3)
        resolution = _worst([result.resolution for result in group], 1) if verdict == "pass" else NOTHING
        rows.append([*setting, Badge(verdict, TONES[verdict]), margin, resolution, str(len(group))])
    header = ["Layer", "Source of truth", "dtype", "Device", "Verdict", "Error / allowance", "Resolution", "Checks"]
    return Table(header, rows)


def _worst(values: Sequence[float | None], digits: int) -> str:
    known = [math.inf if math.isnan(value) else value for value in values if value is not None]
    return f"{max(known):.{digits}g}" if known else NOTHING


def _details(results: Sequence[Result]) -> Iterator[Block]:
    pictures = 0
    for verdict, title in ("fail", "Failures"), ("inconclusive", "Without a verdict"):
        found = [result for result in results if result.verdict == verdict]
        if found:
            yield Heading(2, [title])
        for result in found[:MAX_DETAILED]:
            yield Heading(3, [f"{result.layer}, {result.dtype} on {result.device}"])
            yield Listing(str(result))
            for finding in result.findings.values():
                if finding.verdict == "fail" and finding.error_map and finding.error_map[0]:
                    pictures += 1
                    caption = (
                        f"Where {finding.label} is wrong. Its last axis runs across and the others run down;"
                        " in a large array, a cell shows the worst of its entries."
                    )
                    yield Figure(f"plots/failure-{pictures}.svg", Heatmap(finding.error_map), [caption])
        if len(found) > MAX_DETAILED:
            yield Paragraph([f"{len(found) - MAX_DETAILED} more are in the table only."])


def _omissions(results: Sequence[Result], not_run: Mapping[str, str]) -> Block:
    """One row for each reason, with everything that it applies to."""
    layers: dict[tuple[str, str], dict[str, None]] = defaultdict(dict)
    for result in results:
        for what, why in (*result.not_checked.items(), *((k, f"waived: {v}") for k, v in result.waived.items())):
            layers[what, why][result.layer] = None
    rows = [[what, why, NOTHING] for what, why in not_run.items()]
    rows += [[what, why, ", ".join(names)] for (what, why), names in sorted(layers.items())]
    return Table(["What", "Why", "Layers"], rows) if rows else Paragraph(["Nothing was reported as skipped or waived."])
