"""Score and time `check` beside `jax.test_util.check_grads`, on the JAX layers of tests/corpus/in_jax.

    python -m benchmarks.check_jax corpus [--seeds N]   faulty layers and their twins, with every probe
    python -m benchmarks.check_jax planted [--size N]   zeroed, doubled and negated rows and columns
    python -m benchmarks.check_jax speed                the twins, with JAX's caches empty and then full
    python -m benchmarks.check_jax catalogue            the JAX spelling of each formula, to second order

`check_grads` gets the floating arguments, reverse mode, the case's order and its default tolerances. Times are CPU
seconds of all threads.
"""

import argparse
import statistics
import time
import warnings
from collections import Counter
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax.test_util import check_grads

from checks.truths import NAMES, formula
from tests.corpus import in_jax
from tests.corpus.in_jax import planted
from tests.corpus.verdicts import result_of

DTYPES = ("float32", "bfloat16")


def ours(case, args, seed=0, **options):
    return result_of(case.fn, *args, against=case.against, order=case.order, seed=seed, **options).verdict


def theirs(case, args, seed=0):
    leaves, tree = jax.tree.flatten(args)
    floating = [k for k, x in enumerate(leaves) if isinstance(x, jax.Array) and jnp.issubdtype(x.dtype, jnp.inexact)]

    def function(*given):
        moved = dict(enumerate(leaves)) | dict(zip(floating, map(jnp.asarray, given), strict=True))
        return case.fn(*tree.unflatten(moved.values()))

    try:
        check_grads(function, [leaves[k] for k in floating], case.order, modes=["rev"])
    except AssertionError:
        return "fail"
    return "pass"


def score(cases, seeds):
    for dtype in DTYPES:
        for name, checker in {"check": ours, "check_grads": theirs}.items():
            tally, start = Counter(), time.process_time()
            for seed in range(seeds):
                right = {}
                for case in cases(dtype):
                    np.random.seed(seed)
                    got = checker(case, case.args(), seed)
                    right[case.name] = got == ("fail" if case.wrong else "pass")
                    tally[f"{'faulty' if case.wrong else 'correct'} {got}"] += 1
                    if checker is ours and not right[case.name]:
                        print(f"  {got}: {case.name} (seed {seed})")
                tally += Counter({"pairs right": sum(right[n] and right.get(f"{n}/fixed", False) for n in right)})
            print(f"{dtype}, {name}: {dict(sorted(tally.items()))}, {time.process_time() - start:.0f} s", flush=True)


def seconds(run):
    start = time.process_time()
    run()
    return time.process_time() - start


def speed():
    twins = {case.name.partition("/")[0]: case for case in in_jax.cases("float32") if not case.wrong}
    checkers = {"check_grads": theirs, "check, no probes": partial(ours, probes=[]), "check": ours}
    times = {(name, state): [] for state in ("empty", "full") for name in checkers}
    for case in list(twins.values())[:3]:  # Imports, and the start of XLA.
        ours(case, case.args())
    for case in twins.values():
        args = case.args()
        for name, checker in checkers.items():
            jax.clear_caches()
            for state in ("empty", "full"):
                times[name, state].append(seconds(partial(checker, case, args)))
    for (name, state), each in times.items():
        ratio = statistics.median(a / b for a, b in zip(times["check_grads", state], each, strict=True))
        print(f"caches {state}, {name}: median {statistics.median(each) * 1e3:.0f} ms, {ratio:.2f} times the speed")
    print(f"{len(twins)} layers")


def catalogue():
    tally = Counter()
    for name in NAMES:
        derivation, options = formula(name), {"dtypes": ["float32"], "order": 2, "max_examples": 3, "probes": []}
        exec(derivation.source("jax"), module := {})
        layer = partial(module["apply"], **derivation.constants)
        result = result_of(layer, checker="explore", against=derivation, **options)
        tally[result.verdict] += 1
        if not result.passed:
            print(name, result, flush=True)
    print(dict(tally))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("job", choices=("corpus", "planted", "speed", "catalogue"))
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--size", type=int, default=128)
    given = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    if given.job in ("corpus", "planted"):
        score(in_jax.cases if given.job == "corpus" else partial(planted.cases, given.size), given.seeds)
    else:
        {"speed": speed, "catalogue": catalogue}[given.job]()
