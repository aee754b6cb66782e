"""`check` on ordinary layers with a row, a column or some entries of a gradient spoiled, and no reference.

python -m benchmarks.check_planted [SIZE ...] [--layers other] [--seed 0]
"""

import argparse
import itertools
from collections import Counter

import torch

from benchmarks.check_opinfo import report, verdict
from tests.corpus import planted
from tests.corpus.forms import FORMS

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sizes", nargs="*", type=int, metavar="SIZE", default=[8, 128, 512])
    parser.add_argument("--layers", choices=("first", "other"), default="first")
    parser.add_argument("--forms", nargs="+", choices=FORMS, default=FORMS)
    parser.add_argument("--seed", type=int, default=0)
    given = parser.parse_args()
    torch.set_num_threads(1)
    layers = planted.LAYERS if given.layers == "first" else planted.OTHER_LAYERS
    for form in given.forms:
        correct, faulty = Counter(), Counter()
        for size, dtype in itertools.product(given.sizes, (torch.float32, torch.bfloat16, torch.float16)):
            for case in planted.cases(layers, size, form, dtype):
                torch.manual_seed(given.seed)
                (faulty if case.wrong else correct)[got := verdict(case, given.seed)] += 1
                if got != ("fail" if case.wrong else "pass") and (got != "inconclusive" or form != FORMS[-1]):
                    print(f"  {got:13}{case.name}, {size}, {dtype}", flush=True)
        report(f"{form}, correct", correct)
        report(f"{form}, faulty", faulty)
