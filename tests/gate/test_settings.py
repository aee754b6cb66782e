"""Settings, flags, and the `device` and `dtype` arguments."""

import pytest

from gradproof import settings
from gradproof.checking.layers.pytorch import hardware


@pytest.fixture
def no_gpu(monkeypatch):
    monkeypatch.setattr(hardware, "is_present", lambda name: name == "cpu")


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("efort = 'quick'", "there is no setting 'efort'. Did you mean effort?"),
        ("require_devices = ['cuda']", "Did you mean require-devices?"),
        ("effort = 'some'", "effort must be quick or thorough, not 'some'"),
        ("effort = []", "effort must be"),
        ("seed = true", "seed must be an integer"),
        ("seed = -1", "seed must be an integer"),
        ("require-devices = 'cuda'", "must be a list of devices"),
        ("devices = ['gpu']", "must be a list of devices"),
        ("dtypes = []", "must be a list of dtypes"),
        ("checks = 3", "checks must be a folder's path"),
        ("seed = ", "line 2"),
    ],
)
def test_a_bad_setting_is_an_error(project, line, words):
    project.configure(line)
    for run in project.gate(), project.command("build"):
        assert run.status == 2
        assert words in run.text
        assert "pyproject.toml" in run.text
    assert project.pytest().status == pytest.ExitCode.USAGE_ERROR


@pytest.mark.parametrize("args", [["--seed", "-1"], ["--no-such-flag"], ["--checks", "nowhere"], ["--json", "checks"]])
def test_bad_usage_exits_2_and_writes_no_page(project, args):
    project.tests("def test_it(): check('Layer')")
    assert project.gate(*args).status == 2
    assert not (project.root / "reports").exists()


def test_a_missing_checks_folder_is_named(project):
    assert "there is no folder checks/" in project.gate().text


def test_flags_override_the_file_and_last_for_the_run_only(project):
    before = settings.active
    project.configure("seed = 5\neffort = 'thorough'")
    project.tests("def test_it(): check(f'{settings.active.seed}/{settings.active.examples(3)}')")
    assert list(project.pytest().rows) == ["5/30"]
    assert list(project.gate("--seed", "0", "--effort", "quick").rows) == ["0/3"]
    assert settings.active is before


def test_seed_and_effort_reach_check_and_explore(project):
    project.tests("""
        import torch
        def test_it():
            assert gp.check(torch.sin, torch.ones(2)).seed == 7
            assert gp.check(torch.sin, torch.ones(2), seed=0).seed == 0
            result = gp.explore(torch.neg, torch.randn(9), against=torch.neg, probes=[])
            assert result.seed == 7
            check(str(sum(result.draws.values())))
    """)
    quick, thorough = (int(min(project.gate("--seed=7", f"--effort={effort}").rows)) for effort in settings.EFFORTS)
    assert thorough > 2 * quick


def test_the_gate_draws_the_same_values_each_time(project):
    project.tests("""
        import random, numpy, torch
        from hypothesis import given, settings, strategies
        AT_IMPORT = torch.rand(2)[1].item()
        def test_import(): check(str(AT_IMPORT))
        def test_globals(): check(f"{random.random()},{numpy.random.rand()},{torch.rand(1).item()}")
        @settings(max_examples=3, derandomize=False)
        @given(strategies.integers(0, 2**40))
        def test_drawn(n): check(str(n))
    """)
    first, again, other = (project.gate("--seed", seed).rows for seed in "112")
    assert first == again
    assert first.keys() & other.keys() <= {"0"}


def test_only_the_checks_folder_runs_unless_a_path_is_given(project, monkeypatch):
    project.configure("checks = 'my checks'")
    project.tests("def test_a(): check('A')\ndef test_b(): check('B')", "my checks/test_in.py")
    project.tests("def test_it(): check('Out')", "tests/test_out.py")
    assert list(project.gate().rows) == ["A", "B"]
    assert list(project.gate("-k", "test_b").rows) == ["B"]
    assert list(project.gate("tests").rows) == ["Out"]
    assert list(project.gate("--checks", "tests").rows) == ["Out"]
    assert project.gate("--collect-only").status == 0
    monkeypatch.chdir("tests")
    assert list(project.gate().rows) == ["A", "B"]
    assert not (project.root / "tests/reports").exists()


def test_build_takes_its_folders_from_the_settings(project):
    project.configure("derivations = 'maths'\nreference = 'src/generated'\nreports = 'site'")
    project.write("maths/twice.grad", "input x[N]\noutput y[i] = 2 * x[i]")
    assert project.command("build", "--reports", "pages").status == 0
    assert (project.root / "src/generated/twice.py").exists()
    assert sorted(path.name for path in project.root.iterdir()) == ["maths", "pages", "pyproject.toml", "src"]


ON_EACH = "def test_it(device): check('Layer', device=device)"


@pytest.mark.usefixtures("no_gpu")
def test_a_missing_device_is_counted_and_fails_if_required(project):
    project.tests(ON_EACH)
    run = project.gate()
    assert run.status == 0
    assert "not run: 1 test: no cuda device" in run.text
    project.configure('require-devices = ["cuda"]\nallow-inconclusive = true')
    run = project.gate("--devices", "cpu")
    assert run.status == 3
    assert "the required device cuda is missing" in run.text
    assert project.pytest().status == 1


def test_a_required_device_needs_a_check_that_ran_on_it(project, monkeypatch):
    monkeypatch.setattr(hardware, "is_present", lambda name: True)
    project.tests("def test_it(device): check('Layer', device='cpu')")
    assert "cuda had no check pass on it" in project.gate("--require-devices", "cuda").text
    project.tests("def test_it(device): check('Layer', device=device.replace('cuda', 'cuda:0'))")
    assert project.gate("--require-devices", "cpu,cuda").status == 0


def test_marks_and_settings_narrow_the_matrix(project):
    project.tests("""
        import torch
        pytestmark = pytest.mark.gradproof(devices=["cpu"], dtypes=["float64"])
        @pytest.mark.gradproof(dtypes=[torch.bfloat16, "float32"])
        def test_it(device, dtype): check(f"{device}/{dtype}")
        def test_left_out(dtype): check("never")
    """)
    run = project.gate("--dtypes", "bfloat16,float16")
    assert list(run.rows) == ["cpu/torch.bfloat16"]
    assert "not run: 1 test: the dtypes setting leaves out float64" in run.text


@pytest.mark.parametrize("mark", ["dtype=['float32']", "dtypes='float32'", "devices=['gpu']", "'cpu'"])
def test_a_bad_mark_is_an_error(project, mark):
    project.tests(f"@pytest.mark.gradproof({mark})\ndef test_it(): check('Layer')")
    run = project.gate()
    assert run.status == 2
    assert "the gradproof mark" in run.text


@pytest.mark.parametrize(
    "own",
    [
        "@pytest.fixture\ndef device(): return 'mine'",
        "pytestmark = pytest.mark.parametrize('device', ['mine'])",
        "def pytest_generate_tests(metafunc): metafunc.parametrize('device', ['mine'])",
    ],
)
def test_a_project_keeps_its_own_device(project, own):
    project.tests(f"{own}\ndef test_it(device): check(device)")
    run = project.gate()
    assert (run.status, run.rows) == (0, {"mine": "PASS"})
    assert "not run" not in run.text


def test_a_fixture_of_an_outer_class_is_kept(project):
    project.tests("""
        class TestOuter:
            @pytest.fixture
            def device(self): return "mine"
            class TestInner:
                def test_it(self, device): check(device)
    """)
    assert project.gate().rows == {"mine": "PASS"}
