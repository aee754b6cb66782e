"""Every check and benchmark that needs a GPU, recorded with the hardware in reports/measured/cuda/.

python -m benchmarks.gpu [STEP ...] [--device cuda] [--out FOLDER]

`--device cpu` rehearses the same steps without a GPU. The exit status is that of the first step that fails.
"""

import argparse
import json
import statistics
import subprocess
import sys
import time
from collections import Counter
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from torch.autograd import gradcheck

import gradproof as gp
from benchmarks import sharded
from benchmarks.check_speed import LAYERS, arguments
from gradproof.checking.layers.pytorch.hardware import is_present
from gradproof.cli.status import Status
from gradproof.plugin.page import environment
from tests.corpus import faults, unseen
from tests.corpus.verdicts import verdict

ROOT = Path(__file__).parents[1]
CASES = [*faults.CASES, *unseen.CASES]
SIZES = (32, 256, 1024)
ROUNDS = 5
RANKS, DTYPES = (2, 3), (torch.float32, torch.bfloat16)


def gate(project, device, out):
    """A project's checks/, of which some must pass on the device."""
    results = out / f"{project.name if project != ROOT else 'catalogue'}.json"
    command = [sys.executable, "-m", "gradproof", "check", "-q", "--no-report", "--json", str(results)]
    status = subprocess.run([*command, "--devices", device, "--require-devices", device], cwd=project).returncode
    return {"status": status, "results": results.name}


def corpus(device, out):
    """`check` on the labelled layers. A failed twin, or a passed fault that shows on the example, fails the step."""
    tally, mistakes = Counter(), {}
    for case in CASES:
        if case.name in faults.DORMANT or (case.wrong and case.kind.startswith("dormant")):
            continue
        got = verdict(replace(case, args=partial(moved, case.args, device)))
        tally[f"{'fault' if case.wrong else 'twin'}: {got}"] += 1
        if got != ("fail" if case.wrong else "pass"):
            mistakes[case.name] = got
    print(dict(tally), *(f"{got}: {name}" for name, got in mistakes.items()), sep="\n")
    is_wrong = {"pass", "fail"} & set(mistakes.values())
    status = Status.WRONG if is_wrong else Status.UNSURE if mistakes else Status.HOLDS
    return {"status": status, "verdicts": tally, "mistakes": mistakes}


def moved(draw, device):
    """The same values as on the CPU."""
    return [x.detach().to(device).requires_grad_(x.requires_grad) if torch.is_tensor(x) else x for x in draw()]


def speed(device, out):
    """`check` beside `gradcheck(fast_mode=True)` in float64: the least wall time of alternating runs."""

    def seconds(function):
        start = time.perf_counter()
        function()
        torch.get_device_module(torch.device(device)).synchronize(device)
        return time.perf_counter() - start

    rows = []
    for name, (layer, _) in LAYERS.items():
        for size in SIZES:
            args = moved(partial(arguments, name, size), device)
            ours = partial(gp.check, layer, *args, probes=["backward_twice"])
            theirs = partial(gradcheck, layer, args, fast_mode=True)
            times = [(seconds(ours), seconds(theirs)) for _ in range(ROUNDS)]
            ours, theirs = map(min, zip(*times, strict=True))
            rows.append({"layer": name, "size": size, "check": ours, "gradcheck": theirs})
            print(f"{name:11}{size:5}{ours * 1e3:10.2f} ms{theirs * 1e3:10.2f} ms{theirs / ours:7.1f}x", flush=True)
    ratio = statistics.geometric_mean(row["gradcheck"] / row["check"] for row in rows)
    return {"status": Status.HOLDS, "seconds": rows, "ratio": ratio}


def ranks(device, out):
    """The layers of examples/sharded, on NCCL. It needs a GPU for each rank, so one GPU runs only the right layers."""
    most = torch.cuda.device_count() if device == "cuda" else max(RANKS)
    counts = [count for count in RANKS if count <= most] or [1]
    return {"ranks": counts, **sharded.score(sharded.FAMILIES, counts, DTYPES, device)}


STEPS = {
    "catalogue": partial(gate, ROOT),
    "downstream": partial(gate, ROOT / "examples" / "downstream"),
    "corpus": corpus,
    "speed": speed,
    "sharded": ranks,
}


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("steps", nargs="*", metavar="STEP", help=f"any of {', '.join(STEPS)}; default: all")
    present = getattr(torch.accelerator.current_accelerator(), "type", None)
    parser.add_argument("--device", choices=sorted({"cuda", "cpu", present or "cpu"}), default="cuda")
    parser.add_argument("--out", type=Path, metavar="FOLDER", help="default: reports/measured/DEVICE")
    options = parser.parse_args(argv)
    if unknown := set(options.steps) - set(STEPS):
        parser.error(f"there is no step {min(unknown)}; the steps are {', '.join(STEPS)}")
    device = options.device
    if not is_present(device):
        print(f"not run: torch {torch.__version__} sees no {device} device. Nothing was written.", file=sys.stderr)
        return Status.UNSURE

    out = (options.out or ROOT / "reports" / "measured" / device).resolve()
    out.mkdir(parents=True, exist_ok=True)
    hardware = environment(with_gpus=device == "cuda")
    if device == "cuda":
        properties = torch.cuda.get_device_properties(0)
        hardware |= {
            "CUDA": torch.version.cuda,
            "Compute capability": f"{properties.major}.{properties.minor}",
            "GPU memory": f"{properties.total_memory / 2**30:.0f} GiB",
        }
    steps = dict.fromkeys(STEPS, "not run")
    record = {"date": time.strftime("%Y-%m-%d"), "device": device, "hardware": hardware, "steps": steps}
    statuses = []
    for name in options.steps or STEPS:
        print(f"== {name}", flush=True)
        try:
            steps[name] = STEPS[name](device, out)
        finally:  # Also after a crash, so that the record of an earlier run does not stand for this one.
            (out / "run.json").write_text(json.dumps(record, indent=1) + "\n")
        statuses.append(steps[name]["status"])
    print(f"Recorded in {out / 'run.json'}")
    return next(filter(None, statuses), Status.HOLDS)


if __name__ == "__main__":
    sys.exit(main())
