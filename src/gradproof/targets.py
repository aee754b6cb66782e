"""Python objects that a command line or a setting names as FILE_OR_MODULE:NAME."""

import importlib
import importlib.util
import operator
import re
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from .errors import UsageError

TARGET = re.compile(r"(.+\.py|[\w.]+):([\w.]+)")


def load(target: str) -> Any:
    if not (match := TARGET.fullmatch(target)):
        raise UsageError(f"expected FILE_OR_MODULE:NAME, such as layers.py:FusedNorm, not {target!r}")
    place, name = match.groups()
    if place.endswith(".py") and not Path(place).is_file():
        raise UsageError(f"there is no file {place}")
    try:
        module = _import(place)
    except (Exception, SystemExit) as error:
        raise UsageError(f"importing {place} raised {type(error).__name__}: {error}") from None
    try:
        return operator.attrgetter(name)(module)
    except AttributeError:
        raise UsageError(f"{place} has no {name}") from None


def _import(place: str) -> ModuleType:
    """As Python would find it when run from here, or when running that file."""
    path = Path(place).resolve()
    sys.path.insert(0, str(path.parent if place.endswith(".py") else Path.cwd()))
    if not place.endswith(".py"):
        return importlib.import_module(place)
    # A file may share its name with a module that is already loaded.
    name = path.stem if getattr(sys.modules.get(path.stem), "__file__", str(path)) == str(path) else str(path)
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec and spec.loader
        sys.modules[name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[name])
    return sys.modules[name]
