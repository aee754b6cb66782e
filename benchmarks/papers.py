"""Score the formulas of tests/corpus/unseen_papers: generated code against plain PyTorch, then the claims.

python -m benchmarks.papers
"""

from collections import Counter
from pathlib import Path

import torch

import gradproof as gp
from benchmarks.prove_speed import score
from gradproof.checking.explore.makers import after_formula
from tests.corpus.unseen_papers import layers
from tests.prove.cases import labelled


def verdicts(name: str, text: str) -> list[str]:
    """Those of `check` on the generated NumPy and torch, to second order and in forward mode."""
    formula = gp.derive(text)
    maker = after_formula(formula, torch.empty(0, dtype=torch.float64), layers.SIZES[name])
    arguments = maker.make(maker.ordinary)
    inputs = [position for position, argument in enumerate(formula.arguments) if argument.kind == "input"]
    in_numpy = gp.from_numpy(
        formula.forward, formula.backward, jvp=formula.jvp, double_backward=formula.double_backward
    )
    found = []
    for layer in (in_numpy, formula.apply):
        try:
            result = gp.check(layer, *arguments, against=getattr(layers, name), wrt=inputs, order=2, jvp=True)
        except (gp.GradientError, gp.Inconclusive) as error:
            print(name, error)
            result = error.result
        found.append(result.verdict)
    return found


def main() -> None:
    cases = labelled(Path(layers.__file__).with_name("formulas.toml"))
    texts = {name: text for name, text, _, _ in cases}
    print(dict(Counter(verdict for name, text in texts.items() for verdict in verdicts(name, text))))
    score("claims", cases)


if __name__ == "__main__":
    main()
