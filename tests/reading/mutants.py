"""Correct backward passes with one random change, for the prover alone: it must prove none whose values differ.

python -m tests.reading.mutants COUNT [FIRST_SEED]
"""

import ast
import inspect
import random
import sys
from collections import Counter

import torch

from tests.reading import layers
from tests.reading.layers import LAYERS, function, is_proved, proofs_alone

OPERATORS = [ast.Add, ast.Sub, ast.Mult, ast.Div]
TESTS = [ast.Lt, ast.LtE, ast.Gt, ast.GtE]
METHODS = [["sum", "mean", "amax"], ["sigmoid", "tanh", "abs", "sign"], ["sqrt", "rsqrt"]]
SIZES = [{}, {"N": 1}, {"H": 1}, {"M": 1, "E": 1}, {"N": 4, "M": 4, "E": 4}, {"N": 2, "H": 7}]


def mutated(backward, seed):
    """The function and its source, with another operator, axis, constant or operand."""
    draw, tree = random.Random(seed), ast.parse(inspect.getsource(backward))
    nodes = [node for statement in tree.body[0].body for node in ast.walk(statement)]
    names = sorted(
        {each.arg for each in tree.body[0].args.args}
        | {n.id for n in nodes if isinstance(getattr(n, "ctx", 0), ast.Store) and isinstance(n, ast.Name)}
    )
    before = ast.unparse(tree)
    while ast.unparse(tree) == before:
        match node := draw.choice(nodes):
            case ast.BinOp() | ast.AugAssign():
                node.op = draw.choice(OPERATORS)()
            case ast.Compare():
                node.ops = [draw.choice(TESTS)()]
            case ast.Constant(value=int() | float() as value) if not isinstance(value, bool):
                node.value = draw.choice([1 - value, value + 1, value - 2] if value == int(value) else [value * 1.001])
            case ast.Name(ctx=ast.Load()) if node.id in names:
                node.id = draw.choice(names)
            case ast.Attribute():
                node.attr = draw.choice(next((each for each in METHODS if node.attr in each), [node.attr]))
    exec(source := ast.unparse(tree), namespace := dict(vars(layers)))
    return namespace[backward.__name__], source


def differs(written, mutant):
    for sizes in SIZES:
        for scale in (0.3, 3):
            args = [x.detach() * scale if x.is_floating_point() else x for x in written.args(**sizes)]
            args = [x.requires_grad_(x.is_floating_point()) for x in args]
            varied, dy = [x for x in args if x.requires_grad], torch.randn_like(written.forward(*args))
            try:
                pair = [
                    torch.autograd.grad(function(written.forward, each)(*args), varied, dy)
                    for each in (written.backward, mutant)
                ]
            except Exception:
                return True
            if not all(torch.allclose(a, b, 1e-7, 1e-7) for a, b in zip(*pair, strict=True)):
                return True
    return False


def outcome(seed):
    """What the prover says, whether the values differ, and the mutant."""
    torch.manual_seed(seed)
    written = list(LAYERS.values())[seed % len(LAYERS)]
    mutant, source = mutated(written.backward, seed)
    found = proofs_alone(
        function(written.forward, mutant), *written.args(), shapes=written.shapes, against=written.against
    )
    return (
        "proved" if is_proved(found) else "undecided" if isinstance(found, dict) else "fails",
        differs(written, mutant),
        source,
    )


if __name__ == "__main__":
    tally, first = Counter(), int(sys.argv[2]) if sys.argv[2:] else 0
    for seed in range(first, first + int(sys.argv[1])):
        verdict, is_different, source = outcome(seed)
        tally[f"{'different' if is_different else 'the same'}, {verdict}"] += 1
        if (verdict, is_different) in (("proved", True), ("fails", False)):
            print(f"seed {seed} {verdict}:\n{source}", flush=True)
    print(dict(tally))
