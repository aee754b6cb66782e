"""Score a set of formulas from papers: generated code against plain PyTorch, then the claims.

python -m benchmarks.papers unseen_papers|unseen_papers2
"""

import importlib
import sys
from collections import Counter
from pathlib import Path

import torch

import gradproof as gp
from benchmarks.prove_speed import score
from gradproof.checking.explore.makers import after_formula
from tests.prove.cases import labelled


def verdicts(formula, plain, sizes):
    """Those of `check` on the generated NumPy and torch, in both modes. Stand-ins agree only to first order."""
    maker = after_formula(formula, torch.empty(0, dtype=torch.float64), sizes)
    inputs = [position for position, argument in enumerate(formula.arguments) if argument.kind == "input"]
    options = {"against": plain, "wrt": inputs, "order": 1 if formula.surrogate_inputs else 2, "jvp": True}
    derivatives = {"jvp": formula.jvp, "double_backward": formula.double_backward}
    for layer in (gp.from_numpy(formula.forward, formula.backward, **derivatives), formula.apply):
        try:
            yield gp.check(layer, *maker.make(maker.ordinary), **options).verdict
        except (gp.GradientError, gp.Inconclusive) as error:
            print(error)
            yield error.result.verdict


def main(corpus):
    layers = importlib.import_module(f"tests.corpus.{corpus}.layers")
    cases = labelled(Path(layers.__file__).with_name("formulas.toml"))
    tally = Counter()
    for name, text in {name: text for name, text, _, _ in cases}.items():
        tally.update(verdicts(gp.derive(text), getattr(layers, name), layers.SIZES[name]))
    print(dict(tally))
    score("claims", cases)


if __name__ == "__main__":
    main(*sys.argv[1:])
