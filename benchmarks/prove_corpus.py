"""Score and time `prove` with its default settings, on a set of faulty layers and their twins.

    python -m benchmarks.prove_corpus faults

The time is that beyond `explore`, which runs first.
"""

import argparse
import importlib
import statistics
import time
import warnings
from collections import Counter

import torch

from benchmarks.explore_corpus import CORPORA
from gradproof.checking.explore.api import exploration
from gradproof.checking.prove.api import proved


def score(cases):
    tally, seconds = Counter(), []
    for case in cases:
        torch.manual_seed(0)
        options = {"against": case.against, "order": case.order, "shapes": case.shapes, **case.options}
        explored = exploration(case.fn, *case.args(), **options)
        start = time.process_time()
        result = proved(explored)
        outcome = "proved" if result.proved else result.verdict
        seconds += [time.process_time() - start] * result.proved
        by_prover = " by the prover" * (result.verdict == "fail" and explored.result.passed)
        tally[f"{'faulty' if case.wrong else 'correct'} {outcome}{by_prover}"] += 1
        if outcome != ("fail" if case.wrong else "proved"):
            print(f"{outcome:13}{case.name}: {' '.join(str(result).splitlines()[1:2]).strip()[:200]}", flush=True)
    if seconds:
        print(f"CPU seconds for a proof: median {statistics.median(seconds):.2f}, most {max(seconds):.1f}")
    return tally


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("corpus", choices=CORPORA)
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    tally = score(importlib.import_module(CORPORA[parser.parse_args().corpus]).CASES)
    print(", ".join(f"{name} {count}" for name, count in sorted(tally.items())))
