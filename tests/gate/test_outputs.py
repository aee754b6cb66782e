"""JSON, JUnit, xdist, the verification page, GitHub, and the GPU command."""

import subprocess
import sys
from xml.etree import ElementTree

import pytest

from benchmarks import gpu

MIXED = """
    def test_good(): check("Good", waived={"mutation": "meant"})
    def test_bad(): check("Bad", "fail", margin=float("nan"))
    def test_expected():
        with pytest.raises(gp.GradientError): check("Planted", "fail")
    def test_skipped(): pytest.skip("later")
"""


def test_xdist_gives_the_same_json_and_junit_has_the_verdicts(project):
    project.tests(MIXED)
    project.tests("pytest.skip('whole module', allow_module_level=True)", "checks/test_skipped.py")
    assert project.gate("--json", "serial.json").status == 1
    command = [sys.executable, "-m", "gradproof", "check", "-n2", "--json=new/parallel.json", "--junitxml=junit.xml"]
    run = subprocess.run([*command, "-W", "error"], capture_output=True, text=True)
    assert run.returncode == 1, run.stdout + run.stderr
    found = project.json("new/parallel.json")
    assert found == project.json("serial.json")
    assert (found["verdict"], found["not_run"]) == ("fail", {"later": 1, "whole module": 1})
    assert [(layer["name"], layer["margin"]) for layer in found["layers"]] == [("Good", 0.5), ("Bad", None)]
    case = ElementTree.parse(project.root / "junit.xml").find(".//testcase[@name='test_bad']")
    assert case.find("properties/property").get("value").startswith("fail: FAIL Bad: dx is wrong")


def test_json_never_replaces_a_test_file(project):
    project.tests(MIXED)
    assert project.gate("--json", "checks/test_made_up.py").status == 2
    assert "test_good" in (project.root / "checks/test_made_up.py").read_text()


def test_the_page_shows_this_run_only(project):
    measured = project.root / "reports/measured"
    project.tests("""
        def test_it():
            findings = {"x": gp.Finding("dx", "fail", error_map=[[0.0, 9.0]])}
            results.publish(gp.Result("Bad", "a table", "float32", "cpu", "fail", findings=findings))
    """)
    project.gate()
    assert "FAIL Bad" in (measured / "verification.md").read_text()
    assert list(measured.glob("plots/*.svg"))
    project.tests("def test_it(): check('Good')\ndef test_broken(): assert 0")
    project.gate()
    page = (measured / "verification.md").read_text()
    assert "Bad" not in page
    assert "failed without a verdict" in page
    assert not list(measured.glob("plots/*.svg"))


def test_the_page_does_not_replace_a_file_of_the_users(project):
    project.write("reports/measured/verification.md", "Mine")
    project.tests("def test_it(): check('Good')")
    assert project.gate().status == 2
    assert (project.root / "reports/measured/verification.md").read_text() == "Mine"
    assert project.gate("--no-report").status == 0


@pytest.fixture
def job_summary(project, monkeypatch):
    monkeypatch.setenv("GITHUB_ACTIONS", "true")
    monkeypatch.setenv("GITHUB_WORKSPACE", str(project.root.parent))
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", str(project.root / "summary.md"))
    return project.root / "summary.md"


def commands(run):
    return [line for line in run.text.splitlines() if line.lstrip().startswith("::")]


def test_a_failure_is_annotated_at_its_test(project, job_summary):
    project.tests(MIXED)
    (annotation,) = commands(project.gate())
    source = (project.root / "checks/test_made_up.py").read_text()
    line = source[: source.index("def test_bad")].count("\n") + 1
    place = f"file={project.root.name}/checks/test_made_up.py,line={line}"
    assert annotation.startswith(f"::error title=gradproof%3A Bad,{place}::FAIL Bad: dx is wrong")
    assert "| FAIL | Bad | 1 |" in job_summary.read_text()


def test_names_stay_text_on_github(project, job_summary):
    project.tests(r"""
        NAME = "a|b <b>[c](d) 100%\n::notice::e"
        def test_good(): check(NAME, waived={"mutation": NAME})
        def test_bad(): check(NAME, "fail")
    """)
    (annotation,) = commands(project.gate("--tb=no", "-rN"))
    assert "100%25%0A::notice::e" in annotation
    prose = [line for line in job_summary.read_text().splitlines() if not line.startswith("    ")]
    assert not any(markup in line for line in prose for markup in ("a|b", "<b>", "[c]"))


def test_build_annotates_stale_files_refuted_claims_and_bad_formulas(project, job_summary):
    place = f"file={project.root.name}/derivations/twice.grad"
    project.write("derivations/twice.grad", "input x[N]\noutput y[i] = 2 * x[i]\nclaim dx[i] = dy[i]")
    found = "\n".join(commands(project.command("build", "--check")))
    assert f"stale file,file={project.root.name}/reference/twice.py::" in found
    assert f"claim refuted,{place},line=3::" in found
    assert "1 refuted" in job_summary.read_text()
    project.write("derivations/twice.grad", "input x[N]\noutput y[i] = z[i]")
    assert f"bad formula,{place},line=2::" in commands(project.command("build"))[0]


def test_the_gpu_command_refuses_without_a_gpu(project, monkeypatch, capsys):
    monkeypatch.setattr(gpu, "is_present", lambda name: False)
    assert gpu.main(["--out", "out"]) == 3
    assert "not run" in capsys.readouterr().err
    assert not (project.root / "out").exists()


def test_the_gpu_command_records_the_hardware_and_what_it_left_out(project, monkeypatch):
    monkeypatch.setattr(gpu, "SIZES", (4,))
    assert gpu.main(["speed", "--device", "cpu", "--out", "out"]) == 0
    record = project.json("out/run.json")
    assert {"CPU", "torch"} <= record["hardware"].keys()
    assert record["steps"]["corpus"] == "not run"
    assert len(record["steps"]["speed"]["seconds"]) == len(gpu.LAYERS)
