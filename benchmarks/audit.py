"""`gradproof.audit` on a 6-block model with three kinds of custom op.

    python -m benchmarks.audit

Each figure is the least CPU time of several runs, on one thread. The first run also imports what custom ops need.
"""

import time
from contextlib import suppress

import torch

import gradproof as gp
from benchmarks.check_speed import seconds
from gradproof.checking.layers.pytorch.catching.intercept import Recording
from tests.audit.model import FAULTS, built


def audited(model, batch):
    """The seconds, and each op that is not passed with its module."""
    start = time.process_time()
    with suppress(gp.GradientError, gp.Inconclusive), gp.audit(model) as audit:
        model(batch).backward()
    wrong = [f"{each.verdict} {each.layer} {each.notes[0].split(';')[0]}" for each in audit.results if not each.passed]
    return time.process_time() - start, wrong


def slowdown(model, batch):
    def step():
        model(batch).backward()

    def recorded():
        with Recording(model):
            step()

    plain, ours = map(min, zip(*((seconds(step), seconds(recorded)) for _ in range(20)), strict=True))
    return ours / plain


def main():
    torch.set_num_threads(1)
    for width, tokens in ((20, (3, 16)), (128, (4, 64))):
        for dtype in (torch.float32, torch.bfloat16):
            setting = {"dtype": dtype, "width": width, "tokens": tokens}
            print(f"width {width}, {tokens} tokens, {dtype}: a recorded step takes {slowdown(*built(**setting)):.2f}x")
            for faulty in ([], *([path] for path in FAULTS)):
                took, wrong = min(audited(*built(*faulty, **setting)) for _ in range(2))
                print(f"  {''.join(faulty) or 'correct':20}{took:6.2f} s  {'; '.join(wrong) or 'pass'}", flush=True)


if __name__ == "__main__":
    main()
