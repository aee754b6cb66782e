"""`gradproof.check` beside `torch.autograd.gradcheck`, and beside the layer's own forward and backward pass.

    python -m benchmarks.check_speed [fast] [full] [steps] [scale] [--beside CHECKOUT]

All sides run in turn on one thread; each figure is the least CPU time of several runs. `--beside` also times the
gradproof in another checkout, such as that of a release.
"""

import argparse
import itertools
import json
import math
import os
import statistics
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from torch.autograd import gradcheck

import gradproof as gp
from tests.corpus.verdicts import result_of


def batch_norm(x, gamma, beta):
    return F.batch_norm(x, None, None, gamma, beta, training=True)


def softmax(x):
    return x.softmax(-1)


def attention(q, k, v):
    return (q @ k.T / math.sqrt(q.shape[-1])).softmax(-1) @ v


def gate(a, b):
    return F.silu(a) * b.softmax(-1)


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
    for name, (layer, _) in LAYERS.items():
        args = arguments(name, 32)
        row(name, 32, *race(partial(gp.check, layer, *args), partial(gradcheck, layer, args), 4, 30))


def with_wrong_gradient(layer):
    return lambda x, *rest: layer(1.25 * x - 0.25 * x.detach(), *rest)


def work(name, size, dtype):
    """A layer and its arguments. The first is the one that memory is measured against."""
    torch.manual_seed(0)
    draw = partial(torch.randn, dtype=dtype, requires_grad=True)
    if name == "encoder":
        block = torch.nn.TransformerEncoderLayer(24, 4, 48, dropout=0.0, batch_first=True, dtype=dtype)
        return torch.nn.TransformerEncoder(block, size), [draw(2, 10, 24)]
    if name == "cross-entropy":
        return F.cross_entropy, [draw(96, size), torch.randint(size, (96,))]
    return gate, [draw(size, size), draw(size, size)]


def one_cost(name, size, dtype, outcome):
    """Time in steps, and peak memory over the size of the first argument. It needs a process of its own."""

    def peak():
        # `getrusage` would start from the parent's peak.
        return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024

    def case(size):
        layer, args = work(name, size, getattr(torch, dtype))
        return with_wrong_gradient(layer) if outcome == "fail" else layer, args

    warm, args = case(2)
    result_of(warm, *args)  # Imports are not part of the cost.
    layer, args = case(size)
    variables = [x for x in (*args, *getattr(layer, "parameters", list)()) if x.requires_grad]
    start, verdicts = peak(), []
    cotangent = torch.randn_like(layer(*args))
    step = min(seconds(lambda: torch.autograd.grad(layer(*args), variables, cotangent)) for _ in range(8))
    ours = [seconds(lambda: verdicts.append(result_of(layer, *args).verdict))]
    memory = (peak() - start) / args[0].nbytes
    ours += [seconds(lambda: result_of(layer, *args)) for _ in range(2 * (ours[0] < 3))]
    figures = f"{verdicts[0]:13}{min(ours):7.2f} s {min(ours) / step:6.0f} steps"
    print(figures + f"{memory:6.0f}x memory" * (args[0].nbytes > 2**20))


def costs(title, cases, beside):
    print(title, flush=True)
    for case, checkout in itertools.product(cases, [None, beside] if beside else [None]):
        print(f"  {' '.join(map(str, case)):36}{'beside' if checkout else '':8}", end="", flush=True)
        environment = os.environ | ({"PYTHONPATH": str(checkout / "src")} if checkout else {})
        subprocess.run([sys.executable, "-m", __spec__.name, "--one", json.dumps(case)], check=True, env=environment)


def gates(size):
    return [("gate", size, dtype, outcome) for outcome in ("pass", "fail") for dtype in ("float32", "bfloat16")]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help="fast, full, steps or scale; default: all")
    parser.add_argument("--beside", type=Path, metavar="CHECKOUT")
    parser.add_argument("--one", type=json.loads, help=argparse.SUPPRESS)
    given = parser.parse_args()
    torch.set_num_threads(1)
    if given.one:
        one_cost(*given.one)
        return
    models = [("encoder", 4, "float32", "pass"), ("cross-entropy", 20_000, "bfloat16", "pass")]
    parts = {
        "fast": against_fast_mode,
        "full": against_gradcheck,
        "steps": partial(costs, "check with all probes, in steps of the layer", gates(1000) + models, given.beside),
        "scale": partial(costs, "the same on ten million elements", gates(3162), None),
    }
    for part in given.parts or parts:
        parts[part]()
        if given.beside and part in ("fast", "full"):
            print("beside:", flush=True)
            environment = os.environ | {"PYTHONPATH": str(given.beside / "src")}
            subprocess.run([sys.executable, "-m", __spec__.name, part], check=True, env=environment)


if __name__ == "__main__":
    main()
