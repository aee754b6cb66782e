"""The stand-in device cannot be taken out of a process again, so what uses it runs in another."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def run_tests(*paths):
    """Run pytest with the stand-in, there and in any pytest that those tests start."""
    search_path = os.pathsep.join([*map(os.path.abspath, filter(None, sys.path)), str(ROOT)])
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    environment |= {"PYTEST_PLUGINS": "tests.devices.plugin", "PYTHONPATH": search_path}
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *map(str, paths)]
    return subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
