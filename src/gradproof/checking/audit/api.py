"""The context manager: record, then judge each distinct call, and raise for the gravest."""

from collections import Counter
from collections.abc import Hashable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

from torch import nn

from gradproof import attempts, settings
from gradproof.checking.api import conclude
from gradproof.checking.audit.calls import explore_call, judge_call, reproduction, table_lines, undecided
from gradproof.checking.layers.pytorch.catching.intercept import Recording
from gradproof.checking.layers.pytorch.catching.ops import Op
from gradproof.checking.layers.pytorch.catching.saved import SavedCall
from gradproof.checking.messages import where
from gradproof.errors import UsageError
from gradproof.results import Result, publish
from gradproof.terminal import progress

GRAVEST_FIRST = ("fail", "inconclusive", "pass")


def audit(
    model: nn.Module | None = None,
    *,
    ops: Mapping[str, Mapping[str, Any]] | None = None,
    explore: bool = False,
    prove: bool = False,
) -> "Audit":
    """Check every hand-written backward pass that the block calls, on its real arguments, when the block ends.

    `model` gives module paths. `ops` has options for single ops, over those of `[tool.gradproof.ops]`. `explore` also
    explores each op, and `prove` then tries to prove it. It raises as `check` does.

    >>> import torch
    >>> class Double(torch.autograd.Function):
    ...     forward = backward = staticmethod(lambda ctx, x: 2 * x)
    >>> with audit() as found:
    ...     y = Double.apply(torch.ones(3, requires_grad=True))
    >>> print(found)
    1 op in 1 call, 1 of them distinct: 1 passes
    """
    return Audit(model, ops, explore, prove)


class Audit:
    def __init__(
        self, model: nn.Module | None, ops: Mapping[str, Mapping[str, Any]] | None, explore: bool, prove: bool
    ) -> None:
        if not isinstance(model, nn.Module | None):
            raise UsageError(f"audit takes a module or nothing, not a {type(model).__name__}")
        self._given = settings.Settings().updated({"ops": ops}, "audit").ops
        self._table = {**(settings.active.ops or settings.load(Path.cwd()).ops), **self._given}
        self._explores, self._proves, self.recording = explore or prove, prove, Recording(model)
        self.results: list[Result] = []
        """One for each distinct call, and with `explore` one more for each op."""
        self._verdicts: dict[Op, list[str]] = {}
        self._probed: set[Hashable] = set()

    def __enter__(self) -> Self:
        self.recording.__enter__()
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        __tracebackhide__ = True
        self.recording.__exit__()
        # If the block raised, that stays the error, but a gate still learns of what was wrong until then.
        if kind is None or issubclass(kind, Exception):
            self.check_new_calls(raising=kind is None, is_last=kind is None)

    @property
    def not_checked(self) -> dict[str, str]:
        found = dict(self.recording.left_out)
        for op in self.recording.counts:
            if why := op.entry_in(self._table).get("skip"):
                found[op.name] = why
            elif why := self.recording.unsaved.get(op):
                found[f"some calls of {op.name}"] = why
        called = {name for op in self.recording.counts for name in (op.name, op.full_name)}
        found |= {f"the entry {name}": "no op of that name was called" for name in self._given.keys() - called}
        return found

    def __str__(self) -> str:
        ops, calls = len(self.recording.counts), self.recording.counts.total()
        tally = Counter(min(verdicts, key=GRAVEST_FIRST.index) for verdicts in self._verdicts.values())
        words = {
            "pass": ("passes", "pass"),
            "fail": ("fails", "fail"),
            "inconclusive": ("is undecided", "are undecided"),
        }
        counts = ", ".join(f"{tally[each]} {words[each][tally[each] > 1]}" for each in words if tally[each])
        distinct = sum(not result.draws and bool(result.shapes) for result in self.results)
        head = f"{ops} op{'s' * (ops != 1)} in {calls} call{'s' * (calls != 1)}, {distinct} of them distinct"
        counts += f" ({sum(result.proved for result in self.results)} proved)" * self._proves
        lines = [f"not checked: {what}: {why}" for what, why in self.not_checked.items()]
        return "\n".join([f"{head}: {counts or 'none was checked'}", *lines])

    def check_new_calls(self, raising: bool = True, is_last: bool = False) -> None:
        """Judge what was recorded since the last time, and publish the results."""
        __tracebackhide__ = True
        by_op: dict[Op, list[list[SavedCall]]] = {}
        for repeats in self.recording.take():
            by_op.setdefault(repeats[0].op, []).append(repeats)
        judged = {op.full_name for op in (*by_op, *self._verdicts)}
        by_op |= {op: [] for op in self.recording.unsaved if op.full_name not in judged}
        by_op = {op: calls for op, calls in by_op.items() if "skip" not in op.entry_in(self._table)}
        if not (by_op or is_last):
            return
        with attempts.attempt("an audit"):
            new = self._judge(by_op)
            self.results += new
            if is_last and not self.results:
                new = [undecided("audit", "run the code inside the block, with autograd on", "it saw no op to check")]
            gravest = min(new, key=lambda result: GRAVEST_FIRST.index(result.verdict))
            for result in new:
                if result is not gravest:
                    publish(replace(result, not_checked=result.not_checked | self.not_checked) if is_last else result)
            also = {result.layer: result.notes[0] for result in new if result.verdict == "fail"}
            notes = [f"also wrong: {name}, {place}" for name, place in also.items() if name != gravest.layer]
            notes += str(self).splitlines()[:1] * is_last
            gravest = replace(gravest, notes=gravest.notes + notes, not_checked=gravest.not_checked | self.not_checked)
            (conclude if raising else publish)(gravest)

    def _judge(self, by_op: Mapping[Op, list[list[SavedCall]]]) -> list[Result]:
        found: list[Result] = []
        with progress() as show:
            for done, (op, calls) in enumerate(by_op.items()):
                judged, entry = [], op.entry_in(self._table)
                for position, repeats in enumerate(calls):
                    show(f"auditing {op.name}: op {done + 1} of {len(by_op)}, call {position + 1} of {len(calls)}")
                    judged.append(self._gravest(repeats, entry))
                results = _placed(judged, entry)
                if not calls:
                    results = [undecided(op.name, self.recording.unsaved[op], "no call of it could be kept")]
                elif self._explores and op not in self._verdicts and all(result.passed for result in results):
                    explored = explore_call(calls[0][0], entry, self._proves)
                    results.append(replace(explored, notes=[where([calls[0][0].path], op.place), *explored.notes]))
                self._verdicts.setdefault(op, []).extend(result.verdict for result in results)
                found += results
        return found

    def _gravest(self, repeats: list[SavedCall], entry: Mapping[str, Any]) -> tuple[SavedCall, Result]:
        judged = []
        for call in repeats:
            # The probes would make the same calls for the same kind in another module.
            judged.append((call, result := judge_call(call, entry, probed=call.kind not in self._probed)))
            if result.passed:
                self._probed.add(call.kind)
        return min(judged, key=lambda pair: GRAVEST_FIRST.index(pair[1].verdict))


def _placed(judged: list[tuple[SavedCall, Result]], entry: Mapping[str, Any]) -> list[Result]:
    """Each result with the modules where it holds. The first that is no pass also says what to do."""
    results: list[Result] = []
    for call, result in judged:
        alike = [other.path for other, each in judged if each.verdict == result.verdict and not result.passed]
        notes = [where([call.path, *alike], call.op.place), *result.notes]
        if not result.passed and all(each.verdict != result.verdict for each in results):
            notes.append(reproduction(call, entry))
            is_by_probe = any(finding.probe for finding in result.findings.values())
            notes += [table_lines(call.op.name)] * (not is_by_probe and "against" not in entry)
        results.append(replace(result, notes=notes))
    return results
