"""What opens the gate and what shuts it."""

import pytest

GOOD = "def test_good(): check('Good')\n"


def caught(verdict, handler="pass"):
    return f"def test_it():\n    try: check('Layer', {verdict!r})\n    except AssertionError: {handler}\n"


@pytest.mark.parametrize(
    ("test", "status", "row", "words"),
    [
        ("def test_it(): check('Layer')", 0, "PASS", "Gate PASSED: 2 layers: 2 pass"),
        ("def test_it(): check('Layer', 'fail')", 1, "FAIL", "Gate FAILED"),
        ("def test_it(): check('Layer', 'inconclusive')", 3, "INCONCLUSIVE", "Gate NOT PASSED"),
        ("def test_a(): check('Layer', 'inconclusive')\ndef test_b(): check('Layer', 'fail')", 1, "FAIL", "FAILED"),
        ("def test_it(): raise gp.UsageError('no')", 2, None, "1 test failed without a verdict"),
        ("def test_it(): assert 0", 1, None, "1 test failed without a verdict"),
        ("def test_it(no_such_fixture): pass", 2, None, "Gate COULD NOT RUN"),
        ("import no_such_module", 2, None, "Gate COULD NOT RUN"),
        ("check('Layer', 'fail')", 1, "FAIL", "Gate FAILED"),
        ("@pytest.fixture\ndef late(): yield; check('Layer', 'fail')\ndef test_it(late): pass", 1, "FAIL", "FAILED"),
        (caught("fail"), 1, "FAIL", "The test caught this"),
        (caught("fail", "pytest.skip()"), 1, "FAIL", "The test caught this"),
        (caught("fail", "check('Layer')"), 1, "FAIL", "The test caught this"),
        (caught("fail", "check('Other', 'inconclusive')"), 1, "FAIL", "Gate FAILED"),
        (caught("fail", "raise KeyboardInterrupt"), 1, "FAIL", "Gate FAILED"),
        (caught("inconclusive"), 3, "INCONCLUSIVE", "The test caught this"),
        (caught("inconclusive", "check('Layer')"), 0, "PASS", "set aside by tests: 1 check (Layer)"),
        ("@pytest.mark.xfail(reason='why')\ndef test_it(): check('Layer', 'fail')", 0, "XFAIL", "pass: why (Layer)"),
        ("@pytest.mark.xfail(strict=True)\ndef test_it(): check('Layer')", 1, "PASS", "Gate FAILED"),
        ("@pytest.mark.gradproof(ignore=True)\n" + caught("fail"), 0, None, "1 layer: 1 pass"),
        ("@pytest.mark.skip(reason='slow')\ndef test_it(): pass", 0, None, "not run: 1 test: slow"),
        ("def test_it(): raise KeyboardInterrupt", 3, None, "the run did not finish"),
        ("def test_it(): pytest.exit('enough', returncode=0)", 3, None, "the run did not finish"),
        ("def test_it(): check('Layer', waived={'mutation': 'meant'})", 0, "PASS", "waived: mutation: meant (Layer)"),
        ("def test_it(): check('Layer', not_checked={'dw': 'frozen'})", 0, "PASS", "not checked: dw: frozen (Layer)"),
    ],
)
def test_outcome(project, test, status, row, words):
    project.tests(GOOD + test)
    run = project.gate()
    assert (run.status, run.rows.get("Layer")) == (status, row), run.text
    assert words in run.text


@pytest.mark.parametrize(
    "test",
    [
        "def test_it():\n    with pytest.raises(gp.GradientError, match='dx'): check('Bad', 'fail')",
        "def test_it():\n    with pytest.raises(AssertionError): check('Bad', 'inconclusive')",
        "def test_it(): pytest.raises(gp.GradientError, check, 'Bad', 'fail')",
        "import unittest\nclass T(unittest.TestCase):\n"
        "    def test_it(self):\n        with self.assertRaises(gp.GradientError): check('Bad', 'fail')",
    ],
)
def test_an_expected_failure_is_no_failure(project, test):
    project.tests(GOOD + test)
    run = project.gate()
    assert (run.status, run.rows) == (0, {"Good": "PASS"})
    assert "raised as tests expected: 1 check (Bad)" in run.text


def test_expecting_one_failure_does_not_excuse_the_next(project):
    project.tests("""
        def test_it():
            with pytest.raises(gp.GradientError): check("Bad", "fail")
            try: check("Bad", "fail")
            except AssertionError: pass
    """)
    assert project.gate().status == 1


def test_plain_pytest_shows_a_caught_failure_but_keeps_its_own_verdict(project):
    project.tests(caught("fail"))
    run = project.pytest()
    assert (run.status, run.rows) == (0, {"Layer": "CAUGHT"})
    assert project.pytest("--gradproof").status == 1


@pytest.mark.parametrize(
    "tests",
    [
        "",
        "def test_it(): pass",
        "def test_it(): pytest.skip('later')",
        "def test_it():\n    with pytest.raises(gp.GradientError): check('Bad', 'fail')",
        "def test_it(): check('Weak', 'inconclusive')",
    ],
)
def test_a_run_that_checked_nothing_does_not_pass(project, tests):
    project.tests(tests)
    run = project.gate("--allow-inconclusive")
    assert run.status == 3
    assert "nothing was checked" in run.text
    assert project.pytest("--gradproof", "--gradproof-allow-inconclusive").status != 0


def test_inconclusive_can_be_allowed_but_is_still_shown(project):
    project.tests(GOOD + "def test_it(): check('Weak', 'inconclusive')")
    project.configure("allow-inconclusive = true")
    run = project.gate()
    assert (run.status, run.rows["Weak"]) == (0, "INCONCLUSIVE")
    assert project.gate("--no-allow-inconclusive").status == 3
    project.tests(GOOD + caught("fail", "check('Weak', 'inconclusive')"))
    assert project.gate().status == 1


def test_hundreds_of_checks_are_one_line_with_the_worst_margin(project):
    project.tests("""
        from hypothesis import given, strategies
        @given(strategies.integers())
        def test_wrong(n): check("Wrong", "fail" if n > 1000 else "pass", sizes={"N": n})
        def test_right():
            for n in range(300): check("Right", margin=0.75 if n == 7 else 0.25)
    """)
    run = project.gate("--json", "out.json")
    assert run.rows == {"Right": "PASS", "Wrong": "FAIL"}
    found = project.json("out.json")
    assert [found["layers"][0][key] for key in ("checks", "margin", "seconds")] == [300, 0.75, 75]
    assert [entry["result"]["sizes"] for entry in found["checks"] if entry["outcome"] == "fail"] == [{"N": 1001}]


def test_a_failed_subtest_shuts_the_gate(project):
    project.tests("""
        import unittest
        class T(unittest.TestCase):
            def test_it(self):
                for verdict in ("fail", "pass"):
                    with self.subTest(verdict): check("Layer", verdict)
    """)
    run = project.gate()
    assert (run.status, run.rows) == (1, {"Layer": "FAIL"})


def test_unrelated_runs_are_left_alone(project):
    project.tests("def test_it(): pass\ndef test_other(): pytest.skip()")
    project.configure('require-devices = ["cuda"]')
    run = project.pytest()
    assert run.status == 0
    assert "gradproof" not in run.text
