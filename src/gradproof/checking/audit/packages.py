"""The ops that a package defines."""

import importlib
import pkgutil
from collections.abc import Iterator

import torch

from gradproof.checking.layers.pytorch.catching.ops import Op, op_of
from gradproof.errors import UsageError


def ops_in(package: str) -> tuple[list[Op], dict[str, str]]:
    """And the modules that could not be imported, with reasons."""
    unreadable = dict(_import_all(package))
    if package in unreadable:
        raise UsageError(f"--package {package}: {unreadable[package]}")
    # A class that others derive from is called through them.
    ops = filter(None, (op_of(each) for each in _subclasses(torch.autograd.Function) if not each.__subclasses__()))
    found = {op.full_name: op for op in ops if f"{op.module}.".startswith(f"{package}.")}
    return [found[name] for name in sorted(found)], unreadable


def _import_all(name: str) -> Iterator[tuple[str, str]]:
    try:
        module = importlib.import_module(name)
    except (Exception, SystemExit) as error:
        yield name, f"importing it raised {type(error).__name__}: {error}"
        return
    for inner in pkgutil.iter_modules(getattr(module, "__path__", ())):
        if inner.name not in ("__main__", "conftest", "setup", "test", "tests"):
            yield from _import_all(f"{name}.{inner.name}")


def _subclasses(base: type[torch.autograd.Function]) -> Iterator[type[torch.autograd.Function]]:
    for each in base.__subclasses__():
        yield each
        yield from _subclasses(each)
