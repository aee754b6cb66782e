"""From the proofs of a layer that `explore` passed to the result of `prove`."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from gradproof.checking.judge import SECOND_ORDER
from gradproof.results import Finding, GradientProof, Result

MAX_SHOWN = 3


def with_proofs(explored: Result, settings: Sequence[Mapping[str, GradientProof]]) -> Result:
    """There are proofs for each dtype and device, since code may branch on those."""
    proofs = {name: _joined([each[name] for each in settings]) for name in settings[0]}
    labels = {name: explored.findings[name].label if name in explored.findings else f"d{name}" for name in proofs}
    findings = explored.findings | {
        name: Finding(labels[name], "inconclusive", proof.reason, cause="not proved")
        for name, proof in proofs.items()
        if not proof
    }
    by_sizes: dict[str, list[str]] = {}
    for name, proof in proofs.items():
        by_sizes.setdefault(_some(proof.sizes), []).append(labels[name])
    notes = [
        f"{', '.join(names)}: proved for all values in exact arithmetic, with {sizes}"
        for sizes, names in by_sizes.items()
        if sizes
    ]
    if assumes := _joined(list(proofs.values())).assumes:
        notes.append(f"assuming {'; '.join(assumes)}")
    notes += [f"explore passes: {note}" for note in explored.notes[:1]]
    sampled = {
        each.label: "explored, but not proved"
        for key, each in explored.findings.items()
        if key not in proofs and not key.endswith(SECOND_ORDER)
    }
    result = replace(
        explored, findings=findings, proofs=proofs, notes=notes, not_checked=explored.not_checked | sampled
    )
    return result if all(proofs.values()) else replace(result, verdict="inconclusive", cause="not proved")


def _joined(proofs: Sequence[GradientProof]) -> GradientProof:
    weakest = min(proofs, key=bool)
    return replace(weakest, assumes=list(dict.fromkeys(each for proof in proofs for each in proof.assumes)))


def _some(texts: Sequence[str]) -> str:
    return "; ".join(texts[:MAX_SHOWN]) + f"; and {len(texts) - MAX_SHOWN} more" * (len(texts) > MAX_SHOWN)
