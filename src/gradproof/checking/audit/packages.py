"""The ops that a package defines."""

import importlib
import itertools
import re
from collections.abc import Iterator
from pathlib import Path

import torch

from gradproof.checking.layers.pytorch.catching.ops import Op, op_of
from gradproof.errors import UsageError

NOT_LIBRARY = re.compile(r"__\w+__|conftest|setup|tests?(_\w+)?")


def ops_in(package: str) -> tuple[list[Op], dict[str, str]]:
    """And the modules that could not be imported, with reasons."""
    unreadable = dict(_import_all(package))
    if package in unreadable:
        raise UsageError(f"--package {package}: {unreadable[package]}")
    ops = filter(None, map(op_of, itertools.filterfalse(_is_only_a_base, _subclasses(torch.autograd.Function))))
    found = {op.full_name: op for op in ops if f"{op.module}.".startswith(f"{package}.")}
    return [found[name] for name in sorted(found)], unreadable


def _is_only_a_base(function: type[torch.autograd.Function]) -> bool:
    heirs = function.__subclasses__()
    return bool(heirs) and (function.__name__.startswith("_") or any("backward" not in vars(each) for each in heirs))


def _import_all(name: str) -> Iterator[tuple[str, str]]:
    try:
        module = importlib.import_module(name)
    except KeyboardInterrupt:
        raise
    except BaseException as error:  # It may exit, or skip as a test does.
        yield name, f"importing it raised {type(error).__name__}: {error}"
        return
    for folder in getattr(module, "__path__", ()):
        inner = {each.stem for each in Path(folder).iterdir() if each.suffix == ".py" or any(each.glob("**/*.py"))}
        for each in sorted(inner):
            if each.isidentifier() and not NOT_LIBRARY.fullmatch(each):
                yield from _import_all(f"{name}.{each}")


def _subclasses(base: type[torch.autograd.Function]) -> Iterator[type[torch.autograd.Function]]:
    for each in base.__subclasses__():
        yield each
        yield from _subclasses(each)
