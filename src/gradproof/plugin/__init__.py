"""The pytest plugin: sums up every `check` and `explore` of a run, and is the gate behind `gradproof check`.

`recorder` runs beside the tests and puts what they checked on their reports. `gate` reads the reports, which under
xdist happens in another process, into a `ledger`; `summary` and `page` word it.
`loose_ends` adds what no report can tell. `matrix` supplies `device` and `dtype`, and `auditor` audits each test.
"""

import argparse
from functools import partial

import pytest

from .. import settings
from ..errors import UsageError
from .auditor import Auditor
from .gate import Gate
from .loose_ends import LooseEnds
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
    add("--gradproof-audit", action="store_true", help="be a gate, and check each hand-written backward pass that runs")
    add("--gradproof-explore", action="store_true", help="in an audit, also explore each op")
    add("--gradproof-prove", action="store_true", help="in an audit, also explore each op, and try to prove it")
    add("--gradproof-package", action="append", metavar="NAME", help="in an audit, each op of this package must run")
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

    auditing, is_own_suite = config.getoption("--gradproof-audit"), config.getoption("--gradproof")
    if is_own_suite and config.getoption("--hypothesis-seed", "no such plugin") is None:
        config.option.hypothesis_seed = str(chosen.seed)
    config.add_cleanup(partial(setattr, settings, "active", settings.active))
    settings.active = chosen
    recorder = Recorder(chosen, gating=auditing or is_own_suite, seeding=is_own_suite)
    config.add_cleanup(recorder.close)
    loose = LooseEnds(config, recorder)
    is_asked_for = is_own_suite or chosen != settings.Settings() or any(value is not None for value in flags.values())
    parts = {"recorder": recorder, "loose-ends": loose, "matrix": Matrix(config, chosen, is_asked_for and not auditing)}
    if auditing:
        parts["auditor"] = auditor = Auditor(*map(config.getoption, ("--gradproof-explore", "--gradproof-prove")))
        loose.sources.append(auditor.report)
    if not hasattr(config, "workerinput"):
        parts["gate"] = Gate(config, chosen, recorder.gating, loose)
    for name, part in parts.items():
        config.pluginmanager.register(part, f"gradproof-{name}")
