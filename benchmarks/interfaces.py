"""How long each command and each call takes, on a small input and a large one.

    python -m benchmarks.interfaces

Every row is a fresh process on one thread, the best of two. A call is timed after its imports, on first use.
"""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from gradproof.catalogue import catalogue

RUNS = 2
DEEP = "\n".join(
    [
        "input x[N, H], w[H, H]",
        "h0[n, i] = x[n, i]",
        *(f"h{k + 1}[n, i] = h{k}[n, i] + tanh(sum(j, h{k}[n, j] * w[j, i]))" for k in range(30)),
        "output y[n, i] = h30[n, i]",
    ]
)
TEST = "import torch, gradproof as gp\ndef test_it(): gp.check(torch.nn.LayerNorm({0}), torch.randn({0}, {0}))\n"
COMMANDS = [
    "--help",
    "list",
    "derive batchnorm",
    "derive batchnorm --emit numpy",
    "derive deep.grad",
    "derive deep.grad --emit numpy",
    "build",
    "build --check",
    "check checks/test_32.py",
    "check checks/test_1024.py",
    "explore torch.nn.functional:gelu --against gelu",
    "prove torch.nn.functional:gelu --against gelu",
    "derive torch.nn.functional:gelu --shapes N",
]
SYMBOLIC = "import gradproof as gp, sympy.tensor.tensor; from gradproof.symbolic import prove; gp.derive"
NUMERIC = "import gradproof as gp, torch, torch.fx.experimental.symbolic_shapes; gp.check; gp.explore; gp.derive"
CALLS = [
    (SYMBOLIC, "gp.derive('batchnorm').source()"),
    (SYMBOLIC, "gp.derive('deep.grad').source()"),
    (SYMBOLIC, "gp.derive('batchnorm').prove('sum(i, dx[i, j]) = 0')"),
    *((NUMERIC, f"gp.check(torch.nn.LayerNorm({n}), torch.randn({n}, {n}))") for n in (32, 1024)),
    *((NUMERIC, f"gp.check(torch.nn.LayerNorm({n}), torch.randn({n}, {n}), against='layernorm')") for n in (32, 1024)),
    (NUMERIC, "gp.explore(torch.nn.functional.gelu, against='gelu')"),
    *((NUMERIC, f"gp.prove(torch.nn.LayerNorm({n}), torch.randn({n}, {n}))") for n in (32, 256)),
    *((NUMERIC, f"gp.trace(torch.nn.LayerNorm({n}), torch.randn({n}, {n}))") for n in (32, 1024)),
]


def run(arguments: list[str], folder: Path) -> tuple[float, str]:
    environment = os.environ | {"OMP_NUM_THREADS": "1", "PYTHONDONTWRITEBYTECODE": ""}
    start = time.perf_counter()
    printed = subprocess.check_output([sys.executable, *arguments], cwd=folder, env=environment, text=True)
    return time.perf_counter() - start, printed


def main(folder: Path) -> None:
    shutil.copytree(catalogue()["batchnorm"].parent, folder / "derivations")
    (folder / "deep.grad").write_text(DEEP)
    (folder / "checks").mkdir()
    for size in 32, 1024:
        (folder / "checks" / f"test_{size}.py").write_text(TEST.format(size))
    for command in COMMANDS:
        seconds = min(run(["-m", "gradproof", *command.split()], folder)[0] for _ in range(RUNS))
        print(f"| `gradproof {command}` | {seconds:.2f} |", flush=True)
    for imports, call in CALLS:
        script = f"{imports}; import time; start = time.perf_counter(); {call}; print(time.perf_counter() - start)"
        seconds = min(float(run(["-c", script], folder)[1]) for _ in range(RUNS))
        print(f"| `{call}` | {seconds:.2f} |", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))
