"""Judging one saved call, with what the table of ops says of it."""

import os
import re
import tempfile
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from gradproof import settings, targets
from gradproof.checking.api import examine
from gradproof.checking.explore.api import explore
from gradproof.checking.layers.pytorch.catching.intercept import SavedCall
from gradproof.checking.layers.pytorch.preparing.against import as_formula
from gradproof.checking.layers.pytorch.preparing.omissions import IS_OFF
from gradproof.checking.options import Options
from gradproof.errors import GradientError, Inconclusive, UsageError
from gradproof.results import Finding, Result, unpublished

Entry = Mapping[str, Any]
"""What the table says of one op."""


def loaded(entry: Entry) -> dict[str, Any]:
    """As options for `check`."""
    options = {key: value for key, value in entry.items() if key not in ("skip", "shapes")}
    if isinstance(against := options.get("against"), str) and targets.TARGET.fullmatch(against):
        options["against"] = targets.load(against)
    return options


def judge_call(call: SavedCall, entry: Entry, probed: bool) -> Result:
    given: dict[str, Any] = loaded(entry) | ({} if probed else {"probes": []})
    wrt, against = given.pop("wrt", None), given.pop("against", None)
    options = Options(as_formula(against, call.kwargs) or against, settings.active.seed, **given)
    try:
        with call.setting():
            result, _ = examine(call.op.layer, call.args, call.kwargs, wrt, options)
    except UsageError as error:
        if entry:  # It may well be the entry that does not fit.
            raise
        return undecided(call.op.name, str(error), "it cannot be checked")
    # The caller's own `requires_grad` is part of the call.
    return replace(
        result, layer=call.op.name, not_checked={k: why for k, why in result.not_checked.items() if why != IS_OFF}
    )


def explore_call(call: SavedCall, entry: Entry) -> Result:
    with unpublished(), call.setting():
        try:
            result = explore(call.op.layer, *call.args, kwargs=call.kwargs, shapes=entry.get("shapes"), **loaded(entry))
        except (GradientError, Inconclusive) as error:
            result = error.result
    return replace(result, layer=call.op.name)


def undecided(name: str, detail: str, summary: str) -> Result:
    finding = Finding("its gradient", "inconclusive", detail, summary, "weak evidence")
    return Result(name, "", "", "", "inconclusive", "weak evidence", findings={"call": finding})


def reproduction(call: SavedCall, entry: Entry) -> str:
    """Saves the arguments in a temporary file."""
    handle, file = tempfile.mkstemp(".pt", "gradproof-" + re.sub(r"\W+", "-", call.op.name) + "-")
    try:
        with os.fdopen(handle, "wb") as stream:
            torch.save(call.args, stream)
    except Exception as error:
        Path(file).unlink()
        return f"its arguments could not be saved: {error}"
    options = loaded(entry) | {"kwargs": call.kwargs or None, "seed": settings.active.seed or None}
    spelled = [
        f"{key}={getattr(value, '__name__', None) or repr(value)}"
        for key, value in options.items()
        if value is not None
    ]
    text = f"gp.check({', '.join([call.op.spelling, f'*torch.load({file!r}, weights_only=False)', *spelled])})"
    contexts = ", ".join(f"torch.autocast({device!r}, {dtype})" for device, dtype in call.autocast)
    return "reproduce: " + f"with {contexts}: " * bool(contexts) + text


def table_lines(name: str) -> str:
    key = name if name.isidentifier() and name.isascii() else '"' + name + '"'
    return (
        f'if it is meant so, add to [tool.gradproof.ops]:  {key} = {{ against = "module:plain_version" }}  '
        f'or  {key} = {{ skip = "why" }}'
    )
