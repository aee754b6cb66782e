"""gradproof installed outside the checkout, from its wheel and from a git URL. The dependencies are this run's own."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from dataclasses import dataclass
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
SHIPPED = ("src", "derivations", "reference")
LITTER = shutil.ignore_patterns("__pycache__", "*.egg-info", ".*", "measured")
OFFLINE = ("--quiet", "--no-deps", "--no-index", "--no-build-isolation", "--no-cache-dir")


def run(*command, cwd):
    hidden = ("GITHUB_", "GIT_", "PYTEST_", "PYTHONPATH")
    env = {name: value for name, value in os.environ.items() if not name.startswith(hidden)}
    return subprocess.run(command, cwd=cwd, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def succeed(*command, cwd):
    done = run(*command, cwd=cwd)
    assert done.returncode == 0, done.stdout
    return done.stdout


@dataclass
class Install:
    home: Path

    @classmethod
    def of(cls, requirement, home):
        venv.create(home, symlinks=os.name == "posix")
        install = cls(home)
        # A folder named here is searched last, and its own .pth files are not read: the checkout stays out of reach.
        (install.folder("purelib") / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
        python = install.folder("scripts") / "python"
        succeed(python, "-m", "pip", "install", *OFFLINE, "--ignore-installed", "--no-compile", requirement, cwd=home)
        assert str(home) in succeed(python, "-c", "import gradproof; print(gradproof.__file__)", cwd=home)
        return install

    def folder(self, name):
        return Path(sysconfig.get_path(name, "venv", {"base": self.home}))

    def gradproof(self, *args, cwd):
        return run(self.folder("scripts") / "gradproof", *args, cwd=cwd)


@pytest.fixture(scope="session")
def tree(tmp_path_factory):
    """A copy of what is packaged, so that building leaves nothing in the checkout."""
    copy = tmp_path_factory.mktemp("tree")
    for name in SHIPPED:
        shutil.copytree(ROOT / name, copy / name, ignore=LITTER)
    for path in [ROOT / "pyproject.toml", ROOT / "README.md", *ROOT.glob("LICENSE*")]:
        shutil.copy(path, copy)
    return copy


@pytest.fixture(scope="session")
def wheel(tree, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    succeed(sys.executable, "-m", "pip", "wheel", *OFFLINE, shutil.copytree(tree, folder / "source"), cwd=folder)
    (built,) = folder.glob("*.whl")
    return built


@pytest.fixture(scope="session")
def from_wheel(wheel, tmp_path_factory):
    return Install.of(wheel, tmp_path_factory.mktemp("from-wheel"))


@pytest.fixture(scope="session")
def from_git(tree, tmp_path_factory):
    repository = shutil.copytree(tree, tmp_path_factory.mktemp("git") / "gradproof")
    shutil.copy(ROOT / ".gitignore", repository)  # So that a pattern which hides a shipped file is noticed.
    git = ("git", "-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false")
    for step in ["init"], ["add", "."], ["commit", "-m", "Release"]:
        succeed(*git, *step, cwd=repository)
    return Install.of(f"git+{repository.as_uri()}", tmp_path_factory.mktemp("from-git"))


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and "__pycache__" not in path.parts)
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


def plant(path, right, wrong):
    source = path.read_text(encoding="utf-8")
    assert right in source, "the code has changed: plant this fault anew"
    path.write_text(source.replace(right, wrong), encoding="utf-8")


def expect(done, status, *patterns):
    assert done.returncode == status, done.stdout
    for pattern in patterns:
        assert re.search(pattern, done.stdout), done.stdout


def main_job(install, folder):
    """What `make verify` does, on two formulas."""
    shutil.copytree(ROOT / "checks", folder / "checks", ignore=LITTER)
    shutil.copy(ROOT / "pyproject.toml", folder)
    (folder / "derivations").mkdir()
    for name in ("batchnorm", "binary_deterministic"):
        shutil.copy(ROOT / "derivations" / f"{name}.grad", folder / "derivations")
    check = ("check", "checks/test_reference.py::test_against_autograd")
    expect(install.gradproof("build", cwd=folder), 0, r"Formulas: 2\. Claims: \d+ proved\.")
    expect(install.gradproof(*check, cwd=folder), 0, r"PASS +batchnorm ", r"PASS +binary_deterministic ", "PASSED")
    assert "batchnorm" in (folder / "reports/measured/verification.html").read_text(encoding="utf-8")

    plant(folder / "reference/batchnorm.py", "dx -= dbeta / N", "pass")
    expect(install.gradproof(*check, "-x", cwd=folder), 1, "FAIL batchnorm: dx is wrong", "Gate FAILED")


def example_gate(install, folder):
    shutil.copytree(ROOT / "examples/downstream", folder, ignore=LITTER, dirs_exist_ok=True)
    expect(install.gradproof("build", "--check", cwd=folder), 0, "up to date")
    layers = ("ScaleNorm", "softcap", "affine_relu_forward", "scale_norm")
    expect(install.gradproof("check", cwd=folder), 0, *(rf"PASS +{layer} " for layer in layers), "Gate PASSED")

    plant(folder / "layers/scale_norm.py", "(g * xhat).mean(1", "(g * xhat).sum(1")
    plant(folder / "derivations/softcap.grad", "cap = 30", "cap = 50")
    expect(install.gradproof("check", "-x", cwd=folder), 1, "FAIL ScaleNorm: dx is wrong", "dweight are right")
    expect(install.gradproof("build", "--check", cwd=folder), 1, r"stale: reference.softcap\.py")


def test_the_installs(tree, wheel, from_wheel, from_git, tmp_path_factory):
    """One test, so that xdist builds once. The two installs are the same bytes, so each runs one of the two jobs."""
    shipped = contents(tree / "src/gradproof")
    shipped |= {f"{folder}/{name}": data for folder in SHIPPED[1:] for name, data in contents(tree / folder).items()}
    with zipfile.ZipFile(wheel) as archive:
        packed = {name for name in archive.namelist() if ".dist-info/" not in name}
    assert packed == {f"gradproof/{name}" for name in shipped}, "see the package list in pyproject.toml"
    for install in from_wheel, from_git:
        assert contents(install.folder("purelib") / "gradproof") == shipped

    main_job(from_wheel, tmp_path_factory.mktemp("main-job"))
    example_gate(from_git, tmp_path_factory.mktemp("example"))
