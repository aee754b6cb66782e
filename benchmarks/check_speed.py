"""`gradproof.check` beside `torch.autograd.gradcheck`, and beside the layer's own forward and backward.

python -m benchmarks.check_speed [fast] [full] [scale]

Both sides run in turn on one thread; each figure is the least CPU time of several runs.
"""

import argparse
import itertools
import math
import resource
import statistics
import subprocess
import sys
import time
from contextlib import suppress
from functools import partial

import torch
import torch.nn.functional as F
from torch.autograd import gradcheck

import gradproof as gp


def batch_norm(x, gamma, beta):
    return F.batch_norm(x, None, None, gamma, beta, training=True)


def softmax(x):
    return x.softmax(-1)


def attention(q, k, v):
    return (q @ k.T / math.sqrt(q.shape[-1])).softmax(-1) @ v


# Each layer with the number of axes of each argument.
LAYERS = {
    "batch norm": (batch_norm, (2, 1, 1)),
    "softmax": (softmax, (2,)),
    "GELU": (F.gelu, (2,)),
    "attention": (attention, (2, 2, 2)),
}


def arguments(name, size, dtype=torch.float64):
    torch.manual_seed(0)
    return [torch.randn((size,) * axes, dtype=dtype, requires_grad=True) for axes in LAYERS[name][1]]


def seconds(function):
    start = time.process_time()
    function()
    return time.process_time() - start


def race(ours, theirs, rounds, repeats):
    """The least time of each, with `repeats` runs of ours for each run of theirs."""
    ours()
    times = [(min(seconds(ours) for _ in range(repeats)), seconds(theirs)) for _ in range(rounds)]
    return map(min, zip(*times, strict=True))


def row(name, size, ours, theirs):
    print(f"  {name:11}{size:5}  {ours * 1e3:9.2f} ms {theirs * 1e3:10.2f} ms {theirs / ours:8.1f}x", flush=True)
    return theirs / ours


def against_fast_mode():
    print('check(probes=["backward_twice"]) beside gradcheck(fast_mode=True)')
    ratios = []
    for name, (layer, _) in LAYERS.items():
        for size in (32, 64, 128, 256, 512, 1024):
            args = arguments(name, size)
            ours = partial(gp.check, layer, *args, probes=["backward_twice"])
            theirs = partial(gradcheck, layer, args, fast_mode=True)
            ratios.append(row(name, size, *race(ours, theirs, 100 if size < 256 else 4, 1)))
    print(f"  geometric mean {statistics.geometric_mean(ratios):.2f}x, least {min(ratios):.2f}x")


def against_gradcheck():
    print("check with all probes beside gradcheck")
    for size in (32, 64):
        for name, (layer, _) in LAYERS.items():
            args = arguments(name, size)
            row(name, size, *race(partial(gp.check, layer, *args), partial(gradcheck, layer, args), 2, 30))


def with_wrong_gradient(layer):
    return lambda x, *rest: layer(1.25 * x - 0.25 * x.detach(), *rest)


def one_cost(name, size, dtype, truth, outcome):
    """Time and peak memory as multiples of one forward and backward. It needs a process of its own."""

    def peak():
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss

    plain = LAYERS[name][0]
    layer = with_wrong_gradient(plain) if outcome == "fail" else plain

    def check(args):
        with suppress(gp.GradientError):
            return gp.check(layer, *args, against=plain if truth == "reference" else None).verdict
        return "fail"

    check(arguments(name, 8, getattr(torch, dtype)))  # Imports are not part of the cost.
    start = peak()
    args = arguments(name, int(size), getattr(torch, dtype))
    own = min(seconds(lambda: torch.autograd.grad(layer(*args), args, args[0].detach())) for _ in range(3))
    own_memory, verdicts = peak() - start, []
    ours = seconds(lambda: verdicts.append(check(args)))
    memory = f"{(peak() - start) / own_memory:5.1f}x memory" if own_memory > 20_000 else ""
    case = f"{name:11}{int(size) ** 2:9} {dtype:9}{truth:12}{verdicts[0]:5}"
    print(f"  {case}{ours:7.2f} s {ours / own:6.0f}x time {memory}")


def against_the_layer():
    print("check with all probes beside one forward and backward of the layer", flush=True)
    settings = (("float64", "differences"), ("float32", "differences"), ("bfloat16", "reference"))
    for (dtype, truth), outcome, size in itertools.product(settings, ("pass", "fail"), (1000, 3162)):
        case = ["batch norm", str(size), dtype, truth, outcome]
        subprocess.run([sys.executable, "-m", __spec__.name, "--one", *case], check=True)


PARTS = {"fast": against_fast_mode, "full": against_gradcheck, "scale": against_the_layer}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(PARTS)}; default: all")
    parser.add_argument("--one", nargs=5, help=argparse.SUPPRESS)
    given = parser.parse_args()
    torch.set_num_threads(1)
    if given.one:
        one_cost(*given.one)
    else:
        for part in given.parts or PARTS:
            PARTS[part]()
