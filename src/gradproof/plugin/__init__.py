"""The pytest plugin: sums up every `check` and `explore` of a run, and is the gate behind `gradproof check`.

`recorder` runs beside the tests and puts what they checked on their reports. `gate` reads the reports, which under
xdist happens in another process, into a `ledger`; `summary` and `page` word it.
`matrix` supplies `device` and `dtype`.
"""

import argparse

import pytest

from .. import settings
from ..errors import UsageError
from .gate import Gate
from .matrix import Matrix
from .recorder import Recorder

GATE = "gradproof-gate"
"""The name under which the `Gate` is registered."""

_FLAGS = ("checks", "seed", "effort", "devices", "dtypes", "require-devices", "allow-inconclusive")


def pytest_addoption(parser: pytest.Parser) -> None:
    def names(text: str) -> list[str]:
        return text.replace(",", " ").split()

    add = parser.getgroup("gradproof", "gradproof (flags override [tool.gradproof] in pyproject.toml)").addoption
    add("--gradproof", action="store_true", help="be a gate: seed each test; fail on caught failures or no checks")
    add("--gradproof-checks", metavar="FOLDER", help="what to run if no path is given")
    add("--gradproof-seed", type=int, metavar="N", help="the default seed of check and explore")
    add("--gradproof-effort", metavar="quick|thorough", help="how many examples explore tries by default")
    add("--gradproof-devices", type=names, metavar="A,B", help="the values of the `device` argument")
    add("--gradproof-dtypes", type=names, metavar="A,B", help="the values of the `dtype` argument")
    add("--gradproof-require-devices", type=names, metavar="A,B", help="fail unless a check passes on each")
    add("--gradproof-allow-inconclusive", action="store_true", default=None, help="skip inconclusive tests")
    add(
        "--gradproof-no-allow-inconclusive",
        action="store_false",
        default=None,
        dest="gradproof_allow_inconclusive",
        help=argparse.SUPPRESS,
    )
    add("--gradproof-json", metavar="FILE", help="write the summary and the results as JSON")


@pytest.hookimpl(tryfirst=True)
def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers",
        "gradproof(devices=[...], dtypes=[...], ignore=False): narrow the `device` and `dtype` arguments, or leave "
        "this test's checks out of the summary and the gate.",
    )
    flags = {name: config.getoption(f"--gradproof-{name}") for name in _FLAGS}
    try:
        chosen = settings.load(config.invocation_params.dir, config.rootpath).updated(flags, "command line")
    except UsageError as error:
        raise pytest.UsageError(str(error)) from None
    if flags["checks"] and config.args_source != pytest.Config.ArgsSource.ARGS:
        if not chosen.checks.exists():
            raise pytest.UsageError(f"there is no folder {chosen.checks}/. Put your checks there, or give their path.")
        config.args = [str(chosen.checks)]

    gating = config.getoption("--gradproof")
    if gating and config.getoption("--hypothesis-seed", "no such plugin") is None:
        config.option.hypothesis_seed = str(chosen.seed)
    patches = pytest.MonkeyPatch()
    config.add_cleanup(patches.undo)
    patches.setattr(settings, "active", chosen)
    recorder = Recorder(chosen, gating, patches)
    config.add_cleanup(recorder.close)
    config.pluginmanager.register(recorder, "gradproof-recorder")
    config.pluginmanager.register(Matrix(chosen), "gradproof-matrix")
    if not hasattr(config, "workerinput"):
        config.pluginmanager.register(Gate(config, chosen, gating, recorder), GATE)
