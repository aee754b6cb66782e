from pathlib import Path

from tests.devices.process import run_tests


def test_on_the_standin_device():
    """Every `on_*.py` of this folder, in one process."""
    done = run_tests(*sorted(Path(__file__).parent.glob("on_*.py")))
    assert done.returncode == 0, done.stdout + done.stderr
