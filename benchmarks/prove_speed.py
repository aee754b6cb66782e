"""CPU time of proofs and closed forms, and of plain SymPy on the batch-norm backward at fixed sizes.

    python -m benchmarks.prove_speed

SymPy cannot state the claim for all sizes, so it gets the easier task: one column of N entries, written out.
"""

import statistics
import time
from collections import Counter
from collections.abc import Callable
from functools import partial

import sympy

from gradproof.symbolic.closed import closed_gradient
from gradproof.symbolic.parse import parse, parse_claim
from gradproof.symbolic.prove import prove
from tests.prove.cases import CATALOGUE, CORPUS, FURTHER, HERE, PAPERS, STATUS, formula, labelled


def seconds(work: Callable[[], object]) -> float:
    started = time.process_time()
    work()
    return time.process_time() - started


def report(name: str, times: list[float]) -> None:
    middle, worst = statistics.median(times) * 1e3, max(times) * 1e3
    print(f"{name:24} {len(times):4} in {sum(times):5.2f} s, median {middle:4.0f} ms, slowest {worst:5.0f} ms")


def score(name: str, cases: list[tuple[str, str, str, str]]) -> None:
    verdicts, times = Counter[str](), []
    for formula_name, text, claim, label in cases:
        parsed, started = parse_claim(claim, formula(text)), time.process_time()
        status = prove(formula(text), parsed).status
        times.append(time.process_time() - started)
        verdicts[f"{label} {status}"] += 1
        if status != STATUS[label]:
            print(f"  {label} but {status}: {formula_name}: {claim}")
    report(name, times)
    print("  " + ", ".join(f"{count} {verdict}" for verdict, count in sorted(verdicts.items())))


def sympy_batchnorm(size: int) -> None:
    x, dy = sympy.symbols(f"x:{size}", real=True), sympy.symbols(f"dy:{size}", real=True)
    gamma, eps = sympy.symbols("gamma eps", positive=True)
    centred = [each - sum(x) / size for each in x]
    var = sum(each**2 for each in centred) / size + eps
    weighted = sum(g * each for g, each in zip(dy, centred, strict=True))
    textbook = gamma / size / sympy.sqrt(var) * (size * dy[0] - sum(dy) - centred[0] / var * weighted)
    assert sympy.simplify((gamma * weighted / sympy.sqrt(var)).diff(x[0]) - textbook) == 0


def main() -> None:
    _, text, claim, _ = next(case for case in CORPUS if case[2].startswith("dx[i, j]"))
    ours = seconds(lambda: prove(parse(text), parse_claim(claim, parse(text))))
    print(f"batch-norm dx, all sizes: {ours * 1e3:.0f} ms")
    for size in (2, 3, 4):
        theirs = seconds(partial(sympy_batchnorm, size))
        print(f"  SymPy at N = {size}: {theirs * 1e3:.0f} ms, {theirs / ours:.1f}x")
    unseen = labelled(HERE.parent / "corpus" / "unseen_claims.toml")
    for name, cases in (("corpus", CORPUS), ("further claims", FURTHER), ("papers", PAPERS), ("unseen claims", unseen)):
        score(name, cases)
    catalogue = [parse(path.read_text(encoding="utf-8")) for path in CATALOGUE]
    report("catalogue claims", [seconds(partial(prove, each, claim)) for each in catalogue for claim in each.claims])
    inputs = [(each, argument.name) for each in catalogue for argument in each.inputs]
    report("catalogue closed forms", [seconds(partial(closed_gradient, *each)) for each in inputs])


if __name__ == "__main__":
    main()
