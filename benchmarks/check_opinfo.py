"""`check` without a reference on the first OpInfo sample of each of PyTorch's operators, as it is, with its first
gradient scaled, and with one slice of that zeroed or doubled. Needs expecttest.

    python -m benchmarks.check_opinfo [DTYPE ...] [--samples 1] [--seed 0]
"""

import argparse
import warnings
from collections import Counter

import torch

from gradproof.checking.judge import judge
from gradproof.checking.layers.pytorch.preparing.prepare import prepare
from gradproof.checking.options import Options

FACTORS = {"float64": 1.001, "float32": 1.01, "float16": 1.05, "bfloat16": 1.25}


def verdict(case, seed):
    """That of `check`, without the time that it takes to explain a failure."""
    try:
        return judge(prepare(case.fn, case.args()), Options(seed=seed)).result.verdict
    except Exception:
        return "crash"


def report(title, verdicts):
    total = verdicts.total()
    print(f"{title}: " + ", ".join(f"{name} {n} ({n / total:.1%})" for name, n in verdicts.most_common()), flush=True)


def in_one_slice(axis, factor):
    """Spoils the middle slice along an axis."""

    def spoil(gradient):
        factors = torch.ones(gradient.shape, dtype=gradient.dtype)
        if not factors.numel():
            return gradient
        (factors.select(axis, factors.shape[axis] // 2) if factors.ndim else factors).fill_(factor)
        return gradient * factors

    return spoil


def score(dtype, samples, seed):
    from tests.corpus.opinfo import opinfo_cases, spoiled  # Importing it changes settings of torch.

    faults = {
        f"times {FACTORS[dtype]}": lambda gradient: gradient * FACTORS[dtype],
        "row zeroed": in_one_slice(0, 0),
        "column doubled": in_one_slice(-1, 2),
    }
    correct, tallies = Counter(), {name: Counter() for name in faults}
    for case in opinfo_cases(getattr(torch, dtype), samples):
        correct[got := verdict(case, seed)] += 1
        if got != "pass":
            print(f"  {got:13}{case.name}")
        for name, spoil in faults.items():
            if faulty := spoiled(case, spoil):
                tallies[name][got := verdict(faulty, seed)] += 1
                if got in ("pass", "crash"):
                    print(f"  {got:13}{case.name}, {name}")
    report(dtype, correct)
    for name, tally in tallies.items():
        report(f"{dtype}, {name}", tally)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("dtypes", nargs="*", metavar="DTYPE", default=["float64", "float32", "bfloat16"])
    parser.add_argument("--samples", type=int, default=1)
    parser.add_argument("--seed", type=int, default=0)
    given = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    for name in given.dtypes:
        score(name, given.samples, given.seed)
