"""The result of searches that found no failure."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from gradproof.checking.explore.draw import BATCH, Draw
from gradproof.checking.explore.frozen import gradient_of
from gradproof.checking.explore.search import Search
from gradproof.checking.explore.trials import BROKEN, PASSED, REFUSED, WEAK, Trial
from gradproof.checking.layers.pytorch.preparing.omissions import IS_OFF
from gradproof.checking.layers.pytorch.values.names import name_of
from gradproof.results import Finding, Result

MIN_PASSES, MIN_SHARE = 8, 0.2
"""A search clears a layer only if this many of its draws, and this share of them, could be judged."""
MAX_DETAIL = 160
UNJUDGED = "no such draw could be judged"


def summarise(searches: Sequence[Search], max_examples: int | None) -> Result:
    trials = [trial for search in searches for trial in search.runner.trials]
    notes = _notes(trials)
    gaps = {name: why for search in searches for name, why in (search.left_out | _gaps(search)).items()}
    for search in searches:
        if doubt := _doubt(search, max_examples):
            return replace(doubt, notes=notes, not_checked=gaps)
    results = [trial.result for trial in trials if trial.outcome == PASSED and trial.result]
    keys = dict.fromkeys(key for result in results for key in result.findings)
    findings = {key: _merged([each.findings[key] for each in results if key in each.findings]) for key in keys}
    # What one draw could not check, another may have.
    probes = list(dict.fromkeys(probe for result in results for probe in result.probes))
    always = {name: why for name, why in results[0].not_checked.items() if name not in probes}
    if searches[0].runner.space.frozen:  # Each has been tried, or has a reason of its own among the gaps.
        always = {name: why for name, why in always.items() if why != IS_OFF}
        gaps = {name: why for name, why in gaps.items() if name not in map(gradient_of, findings)}
    return replace(
        results[0],
        dtype=", ".join(dict.fromkeys(result.dtype for result in results)),
        device=", ".join(dict.fromkeys(result.device for result in results)),
        precision=results[0].precision if len(searches) == 1 else "",
        sizes={},
        shapes={} if searches[0].start.sizes else results[0].shapes,
        findings=findings,
        margin=max((found.margin for found in findings.values() if found.margin is not None), default=None),
        resolution=max((found.resolution for found in findings.values() if found.resolution is not None), default=None),
        probes=probes,
        not_checked=always | gaps,
        notes=notes,
    )


def _merged(findings: Sequence[Finding]) -> Finding:
    """The worst margin, and the resolution of the median draw."""
    seen = sorted(found.resolution for found in findings if found.resolution is not None)
    margin = max((found.margin for found in findings if found.margin is not None), default=None)
    remark = findings[0].summary if all(found.summary for found in findings) else ""
    return replace(findings[0], summary=remark, margin=margin, resolution=seen[len(seen) // 2] if seen else None)


def _passed(trials: Sequence[Trial]) -> list[Draw]:
    return [trial.draw for trial in trials if trial.outcome == PASSED]


def _notes(trials: Sequence[Trial]) -> list[str]:
    """The count of each outcome, the sizes that passed, and one example of each outcome that the user can act on."""
    counts = Counter(trial.outcome for trial in trials).most_common()
    lines = [f"{len(trials)} draw{'s' * (len(trials) != 1)}: {', '.join(f'{n} {outcome}' for outcome, n in counts)}"]
    passed, spans = _passed(trials), []
    for name in passed[0].sizes if passed else ():
        low, high = min(draw.sizes[name] for draw in passed), max(draw.sizes[name] for draw in passed)
        spans.append(f"{'the batch' if name == BATCH else name} " + (f"{low} to {high}" if low < high else f"{low}"))
    if spans:
        lines.append(f"sizes that passed: {', '.join(spans)}")
    first = {trial.outcome: trial for trial in reversed(trials) if trial.outcome not in (PASSED, WEAK)}
    for outcome, trial in first.items():
        where = f", as at {trial.draw}" if trial.draw.sizes else ""
        lines.append(f"{outcome}{where}: " + trial.detail.partition("\n")[0][:MAX_DETAIL])
    return lines


def _gaps(search: Search) -> dict[str, str]:
    trials, passed, gaps = search.runner.trials, _passed(search.runner.trials), {}
    for name in search.start.sizes if passed else ():
        judged = {draw.sizes[name] for draw in passed}
        if len(judged) == 1 and any(trial.draw.sizes[name] not in judged for trial in trials):
            gaps[f"{name} other than {judged.pop()}"] = UNJUDGED
    refused = {trial.draw.batch_axes for trial in trials if trial.outcome == REFUSED}
    if passed and (ranks := sorted(refused - {draw.batch_axes for draw in passed})):
        gaps[f"... as {' or '.join(map(str, ranks))} axes"] = "the layer raises there, or computes something else"
    cleared = {each for draw in passed for each in draw.changes}
    changed = (trial for trial in trials if not trial.draw.trained)
    gaps |= {each: UNJUDGED for trial in changed for each in trial.draw.changes if each not in cleared}
    if search.runner.space.example and trials[0].outcome != PASSED:
        gaps["the example itself"] = trials[0].detail
    return gaps


def _doubt(search: Search, max_examples: int | None) -> Result | None:
    """The inconclusive result, if too few draws could be judged."""
    trials, passes = search.runner.trials, len(_passed(search.runner.trials))
    needed = min(MIN_PASSES, math.ceil(max_examples / 2)) if max_examples else MIN_PASSES
    broken = next((trial for trial in trials if trial.outcome == BROKEN), None)
    if not (search.obstacle or broken) and passes >= max(needed, MIN_SHARE * len(trials)):
        return None
    undecided = [trial for trial in trials if trial.outcome != PASSED]
    usual = Counter(trial.outcome for trial in undecided).most_common(1)
    witness = search.obstacle or next((trial for trial in undecided if trial.outcome == usual[0][0]), trials[0])
    if search.obstacle and witness.result:
        return witness.result
    advice = "state the layer's domain with inputs= or sizes=" if undecided else "allow more draws"
    # Were the draws judged at the rate needed, there were only too few of them.
    if search.cut_by and passes >= MIN_SHARE * len(trials):
        advice = f"{search.cut_by}= cut the run short; allow more"
    detail = f"only {passes} of {len(trials)} draws could be judged; {advice}"
    if witness.outcome == WEAK:
        detail += f"\nmostly {witness.outcome}: {witness.detail}"
    summary = "too few draws could be judged"
    if broken:
        summary, detail = BROKEN, f"this is a fault of gradproof's, at the draw {broken.draw.token}"
    some = witness.result or next((trial.result for trial in trials if trial.result), None)
    some = some or Result(name_of(search.runner.space.request.layer), "nothing", "", "", "inconclusive")
    cause = some.cause or "weak evidence"
    finding = Finding("draws", "inconclusive", detail, summary, cause)
    return replace(some, verdict="inconclusive", cause=cause, findings={"draws": finding}, margin=None, resolution=None)
