"""A project in an empty folder, whose tests publish made-up results: the gate needs no torch to be tested."""

import json
import sys
import textwrap
from dataclasses import dataclass
from pathlib import Path

import pytest

from gradproof import results
from gradproof.cli import main

PRELUDE = """\
import pytest
import gradproof as gp
from gradproof import results, settings

def check(layer, verdict="pass", dtype="float32", device="cpu", margin=0.5, **more):
    findings = {"x": gp.Finding("dx", verdict)}
    result = gp.Result(layer, "a table", dtype, device, verdict, findings=findings, margin=margin, seconds=0.25, **more)
    results.publish(result)
    if verdict != "pass":
        raise (gp.GradientError if verdict == "fail" else gp.Inconclusive)(result)

"""
# The second collects garbage, which is slow in a process that holds torch.
LEAN = ("-p", "no:cacheprovider", "-p", "no:unraisableexception", "-q")


@dataclass
class Run:
    status: int
    text: str

    @property
    def rows(self):
        """The verdict of each line of the summary, by layer."""
        table = self.text.partition("\nverdict  ")[2].splitlines()[1:]
        return {line.split()[1]: line.split()[0] for line in table if "s  " in line and line.split()[0].isupper()}


class Project:
    def __init__(self, root, capsys):
        self.root, self.capsys = root, capsys

    def write(self, name, text):
        (path := self.root / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text), encoding="utf-8")

    def tests(self, text, name="checks/test_made_up.py"):
        self.write(name, PRELUDE + textwrap.dedent(text))

    def configure(self, text):
        self.write("pyproject.toml", f"[tool.gradproof]\n{text}\n")

    def json(self, name):
        return json.loads((self.root / name).read_text(), parse_constant=pytest.fail)

    def gate(self, *args):
        return self.command("check", *LEAN, *args)

    def audit(self, *args):
        return self.command("audit", *LEAN, *args)

    def command(self, *args):
        return self._run(main(args, standalone_mode=False))

    def pytest(self, *args):
        return self._run(pytest.main([*LEAN, *args]))

    def _run(self, status):
        for name, module in list(sys.modules.items()):
            if name.startswith(("test_", "conftest")) and Path(module.__file__).is_relative_to(self.root):
                del sys.modules[name]
        return Run(status, "".join(self.capsys.readouterr()))


@pytest.fixture
def project(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setattr(results, "listeners", [])
    for name in ("GITHUB_ACTIONS", "GITHUB_STEP_SUMMARY", "GITHUB_WORKSPACE", "PYTEST_ADDOPTS"):
        monkeypatch.delenv(name, raising=False)
    return Project(tmp_path, capsys)
