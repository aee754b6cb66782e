"""Random formulas against the independent interpreter, for longer than CI can.

python -m benchmarks.fuzz values|sequences|jax|proofs|claims COUNT [FIRST_SEED]
"""

import os

os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")

import sys
import time
import traceback
import zlib
from collections import Counter
from functools import partial
from itertools import count

import hypothesis

import gradproof as gp
from tests.fuzz.claims import claims
from tests.fuzz.formulas import SMALL, formulas
from tests.fuzz.proofs import check_claims, check_proofs
from tests.fuzz.sequences import sequences
from tests.fuzz.values import check_values

CHECKS = {
    "values": (check_values, formulas()),
    "sequences": (check_values, sequences()),
    "jax": (partial(check_values, targets=["jax"]), formulas() | sequences()),
    "proofs": (check_proofs, formulas(SMALL) | sequences()),
    "claims": (check_claims, claims()),
}


def main(kind: str, wanted: str, first_seed: str = "0") -> int:
    """A failure is printed and the run goes on. Only distinct formulas that the parser accepts count."""
    check, strategy = CHECKS[kind]
    seen: set[str] = set()
    tally: Counter[str] = Counter()

    @hypothesis.settings(max_examples=250, deadline=None, database=None, suppress_health_check=hypothesis.HealthCheck)
    @hypothesis.given(strategy)
    def one(text: str) -> None:
        if text in seen or tally["formulas"] >= int(wanted):
            return
        seen.add(text)
        try:
            tally.update(check(text, zlib.crc32(text.encode())))
        except gp.FormulaError:
            tally["refused"] += 1
            return
        except Exception as error:
            tally["FAILED"] += 1
            print("FAILED", *traceback.format_exception(error, limit=-2, chain=False), flush=True)
        tally["formulas"] += 1

    for seed in count(int(first_seed)):
        hypothesis.seed(seed)(one)()
        print(f"seed {seed}, {time.process_time():.0f} s: {dict(sorted(tally.items()))}", flush=True)
        if tally["formulas"] >= int(wanted):
            break
    return bool(tally["FAILED"])


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
