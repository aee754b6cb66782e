"""`[tool.gradproof]` in pyproject.toml. Imports only the standard library."""

import difflib
import re
import tomllib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from .errors import UsageError

EFFORTS = {"quick": 1, "thorough": 10}
"""By how much each effort multiplies a default number of examples."""
DTYPES = ("float64", "float32", "bfloat16", "float16")
FOLDERS = ("derivations", "reference", "checks", "reports")
OP_KEYS = ("against", "skip", "wrt", "order", "jvp", "batched", "probes", "waive", "approx", "shapes")
SEEDS = range(2**32)
"""What every generator takes, NumPy's global one included."""
_DEVICE = re.compile(r"(cpu|cuda|mps|xpu)(:\d+)?")


@dataclass(frozen=True)
class Settings:
    """docs/ci-gate.md describes each setting."""

    derivations: Path = Path("derivations")
    reference: Path = Path("reference")
    checks: Path = Path("checks")
    reports: Path = Path("reports")
    seed: int = 0
    effort: str = "quick"
    devices: tuple[str, ...] = ("cpu", "cuda")
    dtypes: tuple[str, ...] = DTYPES
    require_devices: tuple[str, ...] = ()
    allow_inconclusive: bool = False
    ops: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)

    def examples(self, quick: int) -> int:
        """How many examples to try where a quick run tries `quick`."""
        return quick * EFFORTS[self.effort]

    def updated(self, values: Mapping[str, Any], source: str) -> Self:
        """With `values` in place of the present ones, except those that are None. Errors name `source`."""
        changes: dict[str, Any] = {}
        for name, value in values.items():
            if name not in _RULES:
                near = difflib.get_close_matches(name, _RULES, n=1)
                hint = f"Did you mean {near[0]}?" if near else f"The settings are {', '.join(_RULES)}."
                raise UsageError(f"{source}: there is no setting {name!r}. {hint}")
            if value is not None:
                wanted, accepts, convert = _RULES[name]
                if not accepts(value):
                    raise UsageError(f"{source}: {name} must be {wanted}, not {value!r}")
                changes[name.replace("-", "_")] = convert(value)
        return replace(self, **changes)


active = Settings()
"""The defaults of `check` and `explore`. The pytest plugin replaces it for a run, so read it as `settings.active`."""


def load(*starts: Path) -> Settings:
    """The settings in the nearest pyproject.toml, for the first of `starts` where that has any.

    Its folders are relative to that file; without it, to the current folder.
    """
    for start in starts:
        files = (folder / "pyproject.toml" for folder in (start, *start.parents))
        file = next(filter(Path.is_file, files), None)
        if file and (table := _table(file)) is not None:
            settings = Settings().updated(table, f"{file}: [tool.gradproof]")
            root = Path() if file.parent == Path.cwd() else file.parent
            return settings.updated({name: str(root / getattr(settings, name)) for name in FOLDERS}, str(file))
    return Settings()


def _table(file: Path) -> dict[str, Any] | None:
    text = file.read_text("utf-8-sig", "replace")
    if "gradproof" not in text:  # Whatever is wrong with an unrelated file is not ours to report.
        return None
    try:
        tools = tomllib.loads(text).get("tool")
    except tomllib.TOMLDecodeError as error:
        raise UsageError(f"{file}: {error}") from None
    table = tools.get("gradproof") if isinstance(tools, dict) else None
    if not isinstance(table, dict | None):
        raise UsageError(f"{file}: tool.gradproof must be a table")
    return table


def _list_of(accepts: Callable[[str], object], *, least: int) -> Callable[[Any], bool]:
    return lambda value: (
        isinstance(value, list | tuple)
        and len(value) >= least
        and all(isinstance(s, str) and accepts(s) for s in value)
    )


def _distinct(names: list[str]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(names))


def _is_ops(value: Any) -> bool:
    return isinstance(value, Mapping) and all(
        isinstance(entry, Mapping)
        and entry.keys() <= set(OP_KEYS)
        and isinstance(why := entry.get("skip", "-"), str)
        and why.strip()
        for entry in value.values()
    )


_DEVICES = "a list of devices from cpu, cuda, cuda:N, mps and xpu"
_RULES: dict[str, tuple[str, Callable[[Any], bool], Callable[[Any], Any]]] = {
    # What is wanted, in words and as a test, and how it is stored.
    **dict.fromkeys(FOLDERS, ("a folder's path", lambda value: isinstance(value, str) and value != "", Path)),
    "seed": (f"an integer from 0 to {SEEDS[-1]}", lambda value: type(value) is int and value in SEEDS, int),
    "effort": (" or ".join(EFFORTS), lambda value: value in list(EFFORTS), str),
    "devices": (_DEVICES, _list_of(_DEVICE.fullmatch, least=1), _distinct),
    "dtypes": (f"a list of dtypes from {', '.join(DTYPES)}", _list_of(DTYPES.__contains__, least=1), _distinct),
    "require-devices": (_DEVICES, _list_of(_DEVICE.fullmatch, least=0), _distinct),
    "ops": (f"a table for each op, with keys from {', '.join(OP_KEYS)}, where skip is a reason", _is_ops, dict),
    "allow-inconclusive": ("true or false", lambda value: isinstance(value, bool), bool),
}
