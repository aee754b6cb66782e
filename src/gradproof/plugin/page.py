"""The verification page that `gradproof check` leaves in reports/measured/."""

import os
import platform
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path

from ..document.verification import verification_files
from ..generated import MEASURED, is_generated, write_all
from ..settings import Settings
from .ledger import Ledger
from .summary import conclusion, counted


def write_page(ledger: Ledger, settings: Settings, reports: Path) -> Path:
    results = []
    for entry in ledger.having("pass", "fail", "inconclusive", "xfail"):
        result = replace(entry.result, layer=entry.layer, waived=entry.waived, not_checked=entry.not_checked)
        # The page counts passes, and gives each failure a section: one, not one for each step of shrinking.
        results += [result] * (entry.checks if result.passed else 1)
    not_run = {f"{counted(count, 'test')} ({why})": "skipped" for why, count in sorted(ledger.not_run.items())}
    not_run |= dict.fromkeys(ledger.unexplained(), "the test failed without a verdict")
    not_run |= dict.fromkeys(ledger.problems, "this stops the gate")
    used_gpu = any(result.device.startswith("cuda") for result in results)
    about = {"Run": conclusion(ledger, settings), **environment(with_gpus=used_gpu)}

    folder = reports / MEASURED
    files = {folder / name: text for name, text in verification_files(results, about, not_run).items()}
    write_all(files)
    for old in folder.glob("plots/failure-*.svg"):
        if old not in files and is_generated(old):
            old.unlink()
    return folder / "verification.html"


def environment(*, with_gpus: bool) -> dict[str, str]:
    found = {name: version(name) for name in ("gradproof", "torch", "numpy")}
    found |= {"Python": platform.python_version(), "System": f"{platform.system()} {platform.machine()}"}
    found["CPU"] = f"{_processor()}, {counted(os.cpu_count() or 1, 'core')}"
    if with_gpus:
        from ..checking.layers.pytorch.hardware import gpu_names

        found["GPU"] = ", ".join(gpu_names())
    return found


def _processor() -> str:
    listing = Path("/proc/cpuinfo")  # On Linux, platform.processor() gives at most the architecture.
    lines = listing.read_text().splitlines() if listing.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(names, platform.processor() or platform.machine())
