"""Judging a layer that draws its own noise against a reference that does too."""

import math

from gradproof.checking.evidence import Reading, gravest
from gradproof.checking.layers.base import Kind
from gradproof.checking.messages import Wording, only_means
from gradproof.checking.numerics import policy
from gradproof.checking.numerics.decide import count, decide
from gradproof.checking.numerics.tensors import all_finite
from gradproof.checking.subject import Claim, Subject
from gradproof.checking.truth.entries import Truth
from gradproof.checking.truth.sampled import Means
from gradproof.checking.verdicts.gradients import Gradients


def judge_means(
    subject: Subject, first: Claim, truth: Truth, most_draws: int, not_checked: dict[str, str]
) -> list[Reading]:
    """A reading for the forward value, then one for each variable."""
    draws = max(policy.FEWEST_DRAWS, min(most_draws, policy.DRAW_WORK // max(subject.largest, 1)))
    outputs = _means(subject, first, truth, "forward", draws)
    gradients = _means(subject, first, truth, "gradient", policy.FEWEST_DRAWS)
    if not all(all_finite(means.theirs) for means in (*outputs, *gradients)):
        return [Wording(subject, "forward", 0).undecided("not finite")]
    rate = policy.FALSE_ALARM_RATE / (len(outputs) + len(gradients))
    forward = [_judge(Wording(subject, "forward", k), means, rate) for k, means in enumerate(outputs)]
    if (worst := gravest(*forward)).failed:
        return [worst]
    # The pass is no sharper than the mean is. A mean near zero has no relative error to speak of.
    blur = max(reading.finding.resolution or math.inf for reading in forward)
    not_checked["single forward values"] = only_means(draws, blur)
    noisy = [k for k, means in enumerate(gradients) if means.varies]
    readings = Gradients(subject, first, truth).judge(k for k in range(len(gradients)) if k not in noisy)
    by_mean = {k: _judge(Wording(subject, "gradient", k, first.cotangents), gradients[k], rate) for k in noisy}
    # Each draw's gradient must also belong to that draw's forward pass, unless it is a surrogate's.
    by_draw = Gradients(subject, first, None).judge(k for k in noisy if k not in truth.fixed and not by_mean[k].failed)
    readings |= by_mean | {k: found for k, found in by_draw.items() if found.finding.verdict != "inconclusive"}
    return [worst.but(resolution=blur if blur < 1 else None), *(readings[k] for k in sorted(readings))]


def _means(subject: Subject, first: Claim, truth: Truth, kind: Kind, draws: int) -> list[Means]:
    found = [
        Means(like, draws // policy.PILOT_SHARE) for like in (subject.outputs if kind == "forward" else first.gradients)
    ]
    seeds = () if kind == "forward" else first.cotangents
    for draw in range(1, draws + 1):
        ours, theirs = subject.layer.evaluate(kind, seeds, draw=draw), truth.layer.evaluate(kind, seeds, draw=-draw)
        for means, a, b in zip(found, ours, theirs, strict=True):
            means.add(a, b)
    return found


def _judge(words: Wording, means: Means, rate: float) -> Reading:
    slack = words.subject.precision.outright + words.subject.approx
    entries, pooled = (
        decide(mean, [[estimate]]) for mean, estimate in (means.by_entry(rate, slack), means.pooled(rate, slack))
    )
    if not (entries.agrees and pooled.agrees):
        return words.wrong_mean(entries, pooled, means.count)
    if words.kind == "gradient" and count(entries.unresolved()):
        return words.undecided("noisy")
    resolution = (pooled.allowance[0] / pooled.expected[0].abs()).item()
    return words.passed(max(entries.margin, pooled.margin), resolution if resolution < 1 else None)
