"""Every layer of examples/sharded and each of its bugs, with and without a reference.

python -m benchmarks.sharded [--ranks 2 3] [--dtypes float32 bfloat16] [--device cpu] [--only WORD]

The exit status is 1 if a fault passes or a twin fails, and 3 if one has no verdict.
"""

import argparse
import itertools
import sys
import time
from collections import Counter, defaultdict
from dataclasses import replace

import torch
from torch.distributed.tensor import Replicate

import gradproof as gp
from examples.sharded.layers import FAMILIES
from gradproof.cli.status import Status


def checked(whole, args, against, **options):
    try:
        return gp.check(whole, *args, against=against, **options)
    except (gp.GradientError, gp.Inconclusive) as error:
        return error.result


def results(families, ranks, dtypes, device):
    """The family, the bug or None, and the result. Bugs of a collective need a second rank to show."""
    started = time.perf_counter()
    # While one block is open, the others start without importing torch again.
    with gp.sharded(torch.clone, inputs=Replicate(), outputs=Replicate()):
        print(f"the first start took {time.perf_counter() - started:.1f} s")
        for (name, family), count in itertools.product(families.items(), ranks):
            for bug, layer in {None: family.right, **(family.bugs if count > 1 else {})}.items():
                with gp.sharded(layer, ranks=count, inputs=family.inputs, outputs=family.outputs) as whole:
                    for dtype, against in itertools.product(dtypes, (family.plain, None)):
                        torch.manual_seed(0)
                        args, started = [x.to(device) for x in family.args(dtype)], time.perf_counter()
                        result = checked(whole, args, against)  # Its own time leaves out the diagnosis.
                        result = replace(result, seconds=time.perf_counter() - started)
                        yield f"{name}, {bug or 'right'}, {count} ranks", bug, result


def score(families, ranks, dtypes, device):
    tally, mistakes, seconds = Counter(), {}, defaultdict(list)
    for name, bug, result in results(families, ranks, dtypes, device):
        tally[f"{'fault' if bug else 'twin'}: {result.verdict}"] += 1
        seconds[result.verdict].append(result.seconds)
        print(f"{result.seconds:5.2f} s  {name}: {str(result).splitlines()[0]}", flush=True)
        if result.verdict != ("fail" if bug else "pass"):
            mistakes[f"{name}, {result.dtype}, against {result.truth}"] = result.verdict
    print(dict(tally), *(f"{got}: {name}" for name, got in mistakes.items()), sep="\n")
    for verdict, times in seconds.items():
        print(f"{verdict}: median {sorted(times)[len(times) // 2]:.2f} s, longest {max(times):.2f} s")
    is_wrong = {"pass", "fail"} & set(mistakes.values())
    status = Status.WRONG if is_wrong else Status.UNSURE if mistakes else Status.HOLDS
    return {"status": status, "verdicts": tally, "mistakes": mistakes}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--ranks", nargs="+", type=int, default=[2, 3])
    parser.add_argument(
        "--dtypes", nargs="+", default=["float32", "bfloat16"], choices=["float64", "float32", "bfloat16", "float16"]
    )
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--only", default="", metavar="WORD", help="the layers with this in their name")
    options = parser.parse_args()
    families = {name: family for name, family in FAMILIES.items() if options.only in name}
    dtypes = [getattr(torch, name) for name in options.dtypes]
    return score(families, options.ranks, dtypes, options.device)["status"]


if __name__ == "__main__":
    sys.exit(main())
