"""`gradproof audit`, on a suite and a script that know nothing of gradproof."""

import sys

import pytest

OPS = """
    import torch
    class Good(torch.autograd.Function):
        forward = backward = staticmethod(lambda ctx, x: 2 * x)
    class Bad(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: 2 * x)
        backward = staticmethod(lambda ctx, dy: 3 * dy)
    x = torch.ones(3, requires_grad=True)
"""
GOOD = "from kernels.ops import *\ndef test_good(): assert Good.apply(x).sum() == 6\n"


@pytest.fixture(autouse=True)
def kernels(project, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(project.root))
    project.write("kernels/__init__.py", "")
    project.write("kernels/ops.py", OPS)
    yield
    for name in ("kernels", "kernels.ops"):
        sys.modules.pop(name, None)


def test_a_suite_is_audited_as_it_is(project):
    project.write("tests/test_ops.py", GOOD + "def test_bad(): Bad.apply(x)")
    run = project.audit("--json", "out.json", "--junitxml", "out.xml")
    assert (run.status, run.rows) == (1, {"Good": "PASS", "Bad": "FAIL"})
    assert "backward at kernels/ops.py:7" in run.text and "fail: FAIL Bad" in (project.root / "out.xml").read_text()
    assert project.json("out.json")["failed_tests"] == {"tests/test_ops.py::test_bad": "fail"}
    project.configure('ops = { Bad = { skip = "by design" } }')
    run = project.audit()
    assert run.status == 0 and "not checked: Bad: by design" in run.text


def test_a_suite_without_ops_does_not_pass(project):
    project.write("tests/test_ops.py", "def test_it(): pass")
    assert project.audit().status == 3


def test_ops_of_a_package_that_nothing_called_are_inconclusive_also_under_xdist(project):
    project.write("conftest.py", "")
    project.write("tests/test_ops.py", GOOD)
    run = project.audit("--package", "kernels", "-n", "1")
    assert run.status == 3 and "2 layers: 1 pass, 1 inconclusive" in run.text
    assert "Bad: nothing called it" in run.text
    assert project.audit("--package", "no_such_package").status == 2


def test_a_script_gets_its_arguments_and_is_stopped(project):
    project.write(
        "train.py",
        """
        import sys
        from kernels.ops import *
        for op in (Good, Good, Bad) if sys.argv[1:] == ["--lr", "3"] else ():
            op.apply(x).sum().backward()
        sys.exit("never stopped")
        """,
    )
    run = project.command("audit", "--run", "train.py", "--lr", "3")
    assert run.rows == {"Good": "PASS"} and "not run: the rest of train.py, after 2 steps" in run.text
    assert project.command("audit", "--steps", "3", "--run", "train.py", "--lr", "3").status == 1
    run = project.command("audit", "--run", "train.py")
    assert run.status == 2 and "train.py exited with 'never stopped'" in run.text
    assert project.command("audit", "--run", "missing.py").status == 2


def test_a_script_given_as_a_test_file_gets_its_failure_and_the_way_to_run_it(project):
    project.write("train.py", "from kernels.ops import *\nBad.apply(x)")
    run = project.command("audit", "train.py")
    assert run.status == 1 and "E   FAIL Bad" in run.text and "gradproof audit --run train.py" in run.text


@pytest.mark.parametrize(
    "test",
    [
        "Bad.apply(x)",
        "@pytest.mark.xfail\ndef test_a(): Bad.apply(x)\ndef test_b(): Bad.apply(x)",
        "@pytest.fixture\ndef y(): Bad.apply(x)\n@pytest.mark.gradproof(ignore=True)\ndef test_a(y): ...",
    ],
    ids=["at import", "after an xfail", "in the fixture of an ignored test"],
)
def test_no_call_is_lost_between_tests(project, test):
    project.write("tests/test_ops.py", f"import pytest\n{GOOD}{test}")
    assert project.audit().status == 1
