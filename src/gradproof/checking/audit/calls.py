"""Judging one saved call, with what the table of ops says of it."""

import os
import re
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from gradproof import settings, targets
from gradproof.checking.api import examine
from gradproof.checking.explore.api import exploration
from gradproof.checking.judge import Report
from gradproof.checking.layers.base import LayerError
from gradproof.checking.layers.pytorch.catching.saved import SavedCall
from gradproof.checking.layers.pytorch.preparing.against import as_formula
from gradproof.checking.layers.pytorch.preparing.omissions import IS_OFF
from gradproof.checking.numerics import policy
from gradproof.checking.numerics.tensors import as_real, norm, wide
from gradproof.checking.options import Options
from gradproof.checking.prove.api import proved
from gradproof.errors import FormulaError, UsageError
from gradproof.results import Finding, Result

Entry = Mapping[str, Any]
"""What the table says of one op."""


def loaded(entry: Entry) -> dict[str, Any]:
    """As options for `check`."""
    options = {key: value for key, value in entry.items() if key not in ("skip", "shapes")}
    if isinstance(against := options.get("against"), str) and targets.TARGET.fullmatch(against):
        options["against"] = targets.load(against)
    return options


def judge_call(call: SavedCall, entry: Entry, probed: bool) -> Result:
    try:
        given: dict[str, Any] = {"order": 1 + call.builds_graph} | loaded(entry) | ({} if probed else {"probes": []})
        wrt, against = given.pop("wrt", None), given.pop("against", None)
        options = Options(as_formula(against, call.kwargs) or against, settings.active.seed, **given)
        with call.setting():
            result, report = examine(call.op.layer, call.args, call.kwargs, wrt, options)
            if result.passed and not _repeats_the_run(call, report):
                detail = "it reads a switch or state that has changed since; end the audit while that still holds"
                return undecided(call.op.name, detail, "its gradient is right now, but the audited run got another")
    except (UsageError, FormulaError) as error:
        if call.builds_graph and "order" not in entry:  # An op that refuses a second derivative gives no wrong one.
            return judge_call(call, {**entry, "order": 1}, probed)
        return undecided(
            call.op.name, str(error), "it cannot be checked" + " with its entry in the table" * bool(entry)
        )
    # The caller's own `requires_grad` is part of the call.
    return replace(
        result, layer=call.op.name, not_checked={k: why for k, why in result.not_checked.items() if why != IS_OFF}
    )


def _repeats_the_run(saved: SavedCall, report: Report) -> bool:
    """Whether the op, called again, gives the gradients that it gave in the audited run."""
    if not saved.cotangents:
        return True
    call = report.call
    slots = list(call.arguments.slot_of.values())
    with report.resumed(), suppress(LayerError):
        run = call.forward()
        if call.state.is_random or len(set(slots)) != len(saved.gradients):
            return True
        sent = [saved.cotangents[y.output_nr] if y.requires_grad else None for y in run.native]
        found = dict(zip(call.varied, run.backward([v if v is None else as_real(v) for v in sent]), strict=True))
        pairs = [
            (wide(found[k]), wide(as_real(g)))
            for k, g in zip(slots, saved.gradients, strict=True)
            if k in found and g is not None
        ]
        return not any(a.shape == b.shape and norm(a - b) > policy.CLEAR_SHARE * norm(b) for a, b in pairs)
    return True


def explore_call(call: SavedCall, entry: Entry, proves: bool) -> Result:
    """An op that cannot be proved still passes."""
    with call.setting():
        explored = exploration(
            call.op.layer, *call.args, kwargs=call.kwargs, shapes=entry.get("shapes"), **loaded(entry)
        )
        result = proved(explored) if proves else explored.result
    if result.cause == "not proved":
        reason = next(proof.reason for proof in result.proofs.values() if not proof)
        result = replace(explored.result, proofs=result.proofs, not_checked=result.not_checked | {"a proof": reason})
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
    options = (
        ({"order": 2} if call.builds_graph else {})
        | loaded(entry)
        | {"kwargs": call.kwargs or None, "seed": settings.active.seed or None}
    )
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
