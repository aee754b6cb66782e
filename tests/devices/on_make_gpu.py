"""Every step of `make gpu` on the stand-in device, each on a sample of its work. test_standin.py runs this."""

import json

from benchmarks import gpu
from tests.devices import standin

CHECKS = "gpu and (torchs_own_operator or at_a_tie or test_scale_norm and float32)"
LAYERS = ("dropout/", "rotary/", "row_product/")
"""These make tensors of their own."""


def test_every_step_holds(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTEST_ADDOPTS", f"-p no:cacheprovider -k '{CHECKS}'")
    monkeypatch.setattr(gpu, "CASES", [case for case in gpu.CASES if case.name.startswith(LAYERS)])
    monkeypatch.setattr(gpu, "SIZES", (4,))
    monkeypatch.setattr(gpu, "ROUNDS", 1)
    monkeypatch.delitem(gpu.STEPS, "sharded")  # No backend serves the stand-in; tests/sharded runs it on gloo.
    assert gpu.main(["--device", standin.NAME, "--out", str(tmp_path)]) == 0
    steps = json.loads((tmp_path / "run.json").read_text())["steps"]
    assert {name: step["status"] for name, step in steps.items()} == dict.fromkeys(gpu.STEPS, 0)
    assert steps["corpus"]["verdicts"].keys() == {"fault: fail", "twin: pass"}
