"""Score and time `explore` with its default settings.

    python -m benchmarks.explore_corpus faults --seeds 3
    python -m benchmarks.explore_corpus mutants

`mutants` drops, doubles and negates each term of each gradient in the catalogue, and also scores the diagnosis. The
other sets are pairs of a faulty layer and its twin.
"""

import argparse
import importlib
import statistics
import time
import warnings
from collections import Counter

import torch

from gradproof.catalogue import catalogue
from tests.corpus.verdicts import result_of, verdict
from tests.diagnose.mutants import mutants

CORPORA = {
    "faults": "tests.corpus.faults",
    "unseen": "tests.corpus.unseen",
    "unseen2": "tests.corpus.unseen2",
    "unseen3": "tests.corpus.unseen3",
    "unseen4": "tests.corpus.unseen4",
    "unseen5": "tests.corpus.unseen5",
    "unseen6": "tests.corpus.unseen6",
    "unread": "tests.corpus.unread",
    "reported": "tests.corpus.reported",
    "dormant": "tests.explore.dormant",
    "woken": "tests.explore.woken",
}


def score_pairs(cases, seeds):
    tally, seconds = Counter(), {"correct": [], "faulty": []}
    for seed in seeds:
        right = {}
        for case in cases:
            start = time.process_time()
            got = verdict(case, seed, "explore")
            seconds["faulty" if case.wrong else "correct"].append((time.process_time() - start, case.name))
            right[case.name] = got == ("fail" if case.wrong else "pass")
            if not right[case.name]:
                outcome = {"pass": "missed", "fail": "false alarm"}.get(got, got)
                tally[outcome] += 1
                print(f"{outcome:13}{case.name} (seed {seed})", flush=True)
        for name in (name for name in right if f"{name}/fixed" in right):
            tally.update({"pairs": 1, "pairs right": right[name] and right[f"{name}/fixed"]})
    for kind, times in seconds.items():
        median, (most, name) = statistics.median(each for each, _ in times), max(times)
        print(f"{kind} layers, CPU seconds: median {median:.2f}, most {most:.1f} ({name})")
    return tally


def score_mutants(seeds, every):
    tally = Counter()
    for seed in seeds:
        for mutant in [mutant for name in catalogue() for mutant in mutants(name)][::every]:
            result = result_of(mutant.layer, checker="explore", against=mutant.formula, seed=seed)
            outcome = f"{mutant.judge(result)} cause" if result.verdict == "fail" else result.verdict
            tally.update(["mutants", outcome])
            if outcome != "right cause":
                print(f"{outcome}: {mutant.formula.name}, {mutant.factor} x {mutant.term.text}", flush=True)
    return tally


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("corpus", choices=[*CORPORA, "mutants"])
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--every", type=int, default=1, help="take one mutant in this many")
    given = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    if given.corpus == "mutants":
        tally = score_mutants(range(given.seeds), given.every)
    else:
        tally = score_pairs(importlib.import_module(CORPORA[given.corpus]).CASES, range(given.seeds))
    print(", ".join(f"{name} {count}" for name, count in sorted(tally.items())))
