"""`check` without a reference on the first OpInfo sample of each of PyTorch's operators, as it is and with its first
gradient scaled. Needs expecttest.

    python -m benchmarks.check_opinfo [DTYPE ...] [--samples 1] [--seed 0]
"""

import argparse
import warnings
from collections import Counter

import torch

from gradproof.checking.judge import judge
from gradproof.checking.layers.pytorch.prepare import prepare
from gradproof.checking.options import Options
from tests.corpus.opinfo import opinfo_cases, spoiled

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


def score(dtype, samples, seed):
    correct, scaled, factor = Counter(), Counter(), FACTORS[dtype]
    for case in opinfo_cases(getattr(torch, dtype), samples):
        correct[got := verdict(case, seed)] += 1
        if got != "pass":
            print(f"  {got:13}{case.name}")
        if faulty := spoiled(case, lambda gradient: gradient * factor):
            scaled[got := verdict(faulty, seed)] += 1
            if got in ("pass", "crash"):
                print(f"  {got:13}{case.name} times {factor}")
    report(dtype, correct)
    report(f"{dtype} times {factor}", scaled)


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
