"""Score `check`, `explore` or `gradcheck` on a corpus in tests/corpus.

    python -m benchmarks.check_corpus hard --seeds 20
    python -m benchmarks.check_corpus faults --checker gradcheck

A faulty case is right if it fails, a correct one if it passes. A pair is right if both of its cases are. The checker
sees only what the layer's author would give it.
"""

import argparse
import importlib
import time
import warnings
from collections import Counter

import torch

from tests.corpus.verdicts import CHECKERS, verdict


def score(corpus, checker, seeds):
    """Count the outcomes, printing each that is not right."""
    tally, start = Counter(), time.process_time()
    for seed in range(seeds):
        right = {}
        for case in corpus.CASES:
            got = verdict(case, seed, checker)
            right[case.name] = got == ("fail" if case.wrong else "pass")
            outcome = "right" if right[case.name] else {"pass": "missed", "fail": "false alarm"}.get(got, got)
            is_dormant = case.name in getattr(corpus, "DORMANT", ()) or case.kind.startswith("dormant")
            if outcome == "missed" and is_dormant:
                outcome = "missed but dormant"
            elif outcome != "right":
                print(f"{outcome:13}{case.name} (seed {seed})")
            tally.update(["runs", outcome])
        pairs = [name for name in right if f"{name}/fixed" in right]
        tally += Counter({"pairs": len(pairs), "pairs right": sum(right[n] and right[f"{n}/fixed"] for n in pairs)})
    tally["CPU seconds"] = round(time.process_time() - start)
    return tally


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("corpus", choices=("hard", "faults", "slipped", "unseen", "unseen2"))
    parser.add_argument("--checker", choices=CHECKERS, default="check")
    parser.add_argument("--seeds", type=int, default=1)
    given = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    tally = score(importlib.import_module(f"tests.corpus.{given.corpus}"), given.checker, given.seeds)
    print(", ".join(f"{name} {count}" for name, count in sorted(tally.items())))
