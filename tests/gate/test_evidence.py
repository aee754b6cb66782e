"""The gate passes only on evidence that every check that began has ended well, and it lists what was left out."""

import subprocess
import sys

import pytest

GOOD = """
import os, threading, time, unittest, torch
from torch import nn
X = torch.ones(3, dtype=torch.float64)
def test_good(): check('Good')
def mistyped(): gp.check(torch.sin, X, wrt=["z"])
def quietly(run, *args):
    try: run(*args)
    except Exception: pass
def stepping(inner): return gp.check(nn.Sequential(inner), X)
"""
NAN = "nn.Threshold(9, float('nan'))"
UNITTEST = "class T(unittest.TestCase):\n    def test_it(self):\n        with self.assertRaises({}): {}\n"


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("test", "status", "words"),
    [
        ("def test_it(): quietly(mistyped)", 2, "the check of sin raised UsageError"),
        ("def test_it(): (t := threading.Thread(target=mistyped)).start(); t.join()", 2, "raised UsageError"),
        ("quietly(mistyped)", 2, "raised UsageError"),
        ("pytestmark = pytest.mark.xfail\nquietly(check, 'Bad', 'fail')", 1, "outside any test"),
        ("def test_good(): check('Again')", 0, "test_made_up.py::test_good: pytest did not collect it"),
        ("def test_it(): pytest.raises(gp.UsageError, mistyped)", 0, "Gate PASSED"),
        (UNITTEST.format("gp.UsageError", "mistyped()"), 0, "Gate PASSED"),
        (UNITTEST.format("KeyError", "{}[0]") + "        quietly(check, 'Bad', 'fail')", 1, "The test caught this"),
        (f"def test_it(): stepping(nn.Tanh()); quietly(stepping, {NAN})", 3, "The test caught this"),
        (f"def test_it(): stepping(nn.Threshold(0, 0)); quietly(stepping, {NAN})", 0, "set aside"),
        ("def test_it(subtests):\n    with subtests.test(): check('Weak', 'inconclusive')", 3, "Gate NOT PASSED"),
        ("class TestIt:\n    def __init__(self): ...\n    def test_it(self): ...", 0, "not run: cannot collect"),
        (
            "@pytest.mark.parametrize('met', [pytest.raises(gp.GradientError)])\n"
            "def test_it(met):\n    with met: check('Bad', 'fail')",
            0,
            "raised as tests expected",
        ),
    ],
)
def test_how_a_check_ends(project, test, status, words):
    project.tests(GOOD + test)
    run = project.gate("-W", "default")
    assert run.status == status and words in run.text, run.text


def test_a_check_that_is_still_running_shuts_the_gate(project):
    project.tests(
        GOOD + "began, go = threading.Event(), threading.Event()\n"
        "def slow(x): began.set(); go.wait(); return x\n"
        "def test_it(request):\n"
        "    (t := threading.Thread(target=gp.check, args=(slow, X))).start(); began.wait()\n"
        "    request.config.add_cleanup(t.join); request.config.add_cleanup(go.set)"
    )
    run = project.gate()
    assert run.status == 3 and "the check of slow had not ended" in run.text


@pytest.mark.parametrize("workers", ["0", "1"])
def test_what_is_left_out_is_listed(project, workers):
    project.tests("def test_good(): check('Good')\ndef test_slow(): ...\ndef test_weak(): check('W', 'inconclusive')")
    project.tests("def test_it(): check('Bad', 'fail')", "checks/check_norm.py")
    run = project.gate("-k", "not slow", "--allow-inconclusive", "-n", workers)
    assert run.status == 0
    for line in ("1 test: deselected", "checks/check_norm.py: pytest did not collect it", "1 test: the rest of it"):
        assert f"not run: {line}" in run.text


@pytest.mark.parametrize(("before", "status"), [("pass", 3), ("fail", 1)])
def test_a_process_that_ends_early_does_not_pass(project, before, status):
    project.tests(f"import os\ndef test_a(): check('A', {before!r})\ndef test_b(): os._exit(0)")
    done = subprocess.run([sys.executable, "-m", "gradproof", "check"], capture_output=True, text=True)
    assert done.returncode == status and "before the run did" in done.stderr


SUPPLYING = "def pytest_generate_tests(metafunc):\n    {}metafunc.parametrize('dtype', ['int8', 'utf8'])"


@pytest.mark.parametrize(
    "conftest",
    [
        "",
        "@pytest.hookimpl(wrapper=True)\n" + SUPPLYING.format("yield; "),
        "@pytest.hookimpl(trylast=True)\n" + SUPPLYING.format(""),
    ],
)
def test_an_unrelated_suite_runs_as_without_the_plugin(project, conftest):
    project.write("conftest.py", "import pytest\n" + conftest)
    project.write("test_columns.py", "def test_it(dtype): assert dtype in ('int8', 'utf8')")
    ours, theirs = (project.pytest(*flags) for flags in ([], ["-p", "no:gradproof"]))
    assert (ours.status, ours.text.split()[0]) == (theirs.status, theirs.text.split()[0])
    if conftest:
        project.write("test_other.py", "import gradproof")
        assert project.pytest().status == 0


def test_plain_pytest_supplies_the_arguments_in_a_project_that_uses_gradproof(project):
    project.tests("def test_it(dtype): check(str(dtype))")
    assert len(project.pytest().rows) == 4
