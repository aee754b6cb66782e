"""Entry points load only the heavy libraries that they need."""

import subprocess
import sys

import pytest

HEAVY = {"torch", "sympy", "numpy", "hypothesis", "scipy", "jax"}


def loaded(code, folder):
    script = f"import sys\n{code}\nprint('\\n', *sys.modules)"
    done = subprocess.run([sys.executable, "-c", script], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return set(done.stdout.splitlines()[-1].split())


def commands(*lines):
    calls = (f"assert not main({line.split()}, standalone_mode=False)" for line in lines)
    return "\n".join(["from gradproof.cli import main", *calls])


@pytest.mark.parametrize(
    "code", ["import gradproof", commands("--help", "check --help", "list")], ids=["import", "cli"]
)
def test_light_entry_points(code, tmp_path):
    assert not HEAVY & loaded(code, tmp_path)


def test_an_unrelated_pytest_run(tmp_path):
    (tmp_path / "test_unrelated.py").write_text("def test_it(): pass")
    modules = loaded("import pytest\nassert pytest.main([]) == 0", tmp_path)
    assert "gradproof.plugin" in modules
    assert not HEAVY & modules


def test_derive_and_build_load_no_torch(tmp_path):
    (tmp_path / "derivations").mkdir()
    (tmp_path / "derivations/square.grad").write_text("input x[N]\noutput y[i] = x[i]^2\nclaim dx[i] = 2*x[i]*dy[i]")
    modules = loaded(commands("derive relu", "derive relu --emit torch", "build", "build --check"), tmp_path)
    assert "sympy" in modules
    assert not {"torch", "jax"} & modules
