"""Operations to lines of Python: what gets a variable, in which order, and which arrays are overwritten."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence

from .program import Op
from .spellings import SPELLINGS, Target

MAX_INLINE_OPS = 8
"""A longer expression is hard to read, and is split over lines."""
LONGEST_NAME = 20


class Schedule:
    def __init__(
        self,
        sections: Sequence[tuple[str, str, Op]],
        results: Sequence[Op],
        target: Target,
        is_large: Callable[[Op], bool],
        fresh: Callable[[str], str],
        local_names: Mapping[str, str],
        is_there: Callable[[Op, Op], bool] = lambda buffer, op: True,
        homes: Mapping[Op, str] | None = None,
    ) -> None:
        """A section is a comment, a variable name, and the operation that ends it.

        `is_there` says whether an array is computed whenever an operation is. `homes` has arrays to write results to.
        """
        self.is_there, self.homes = is_there, homes or {}
        self.sections, self.results, self.target, self.is_large, self.fresh = sections, results, target, is_large, fresh
        self.local_names = local_names
        self.names: dict[Op, str] = {}
        for _, name, op in sections:
            if not SPELLINGS[op.kind].is_view:
                self.names.setdefault(op, name)
        self.ops = list(_in_order([op for _, _, op in sections], set()))
        self.uses = Counter(_viewed(operand) for op in self.ops for operand in op.operands if _viewed(op) is op)
        self.stored = self._stored()
        self.groups = self._grouped()
        self.reused = self._reused() if target == "numpy" else {}

    def lines(self) -> Iterator[tuple[str, Op | None]]:
        """Each with the operation that it computes, unless it is a comment."""
        self._name_the_rest()
        for (comment, _, _), group in zip(self.sections, self.groups, strict=True):
            yield from ((line, None) for line in comment.splitlines())
            yield from ((self._assignment(op), op) for op in group)

    def text(self, op: Op, needs: int = 0) -> str:
        """The operation as an expression."""
        return self.names[op] if op in self.stored else self._bracketed(op, needs)

    def _bracketed(self, op: Op, needs: int) -> str:
        text = self._spelled(op)
        return f"({text})" if SPELLINGS[op.kind].binds < needs else text

    def _spelled(self, op: Op, out: str = "") -> str:
        spelling = SPELLINGS[op.kind]
        template = spelling.into if out else spelling.template(self.target)
        needs = [*([] if out else spelling.needs), *[0] * len(op.operands)]
        operands = [self.text(operand, need) for operand, need in zip(op.operands, needs, strict=False)]
        lists = {"all": ", ".join(operands), "rest": ", ".join(operands[1:])}
        return template.format(*operands, out=out, **lists, **self.local_names, **dict(op.details))

    def _assignment(self, op: Op) -> str:
        name, spelling, buffer = self.names[op], SPELLINGS[op.kind], self.reused.get(op)
        if op in self.homes:
            return f"{name} = {self._spelled(op, self.homes[op])}"
        if buffer is None:
            return f"{name} = {self._spelled(op)}"
        if self.names[buffer] == name and spelling.augmented and buffer in op.operands[: 1 + spelling.commutes]:
            return f"{name} {spelling.augmented} {self.text(op.operands[op.operands[0] is buffer])}"
        return f"{name} = {self._spelled(op, self.names[buffer])}"

    def _stored(self) -> set[Op]:
        stored, weight = set(self.names), dict[Op, int]()
        leading = {each for op in self.names if not self.is_large(op) for each in op.operands}
        for op in self.ops:
            spelling = SPELLINGS[op.kind]
            weight[op] = (not spelling.is_view) + sum(weight[each] for each in op.operands if each not in stored)
            is_trivial = spelling.is_view or (not op.sizes and weight[op] <= 1 and op.kind in ("real", "integer"))
            is_buffer = self.target == "numpy" and op.type == "real" and self.is_large(op) and not spelling.is_borrowed
            if not is_trivial and (
                self.uses[op] > 1 or weight[op] > MAX_INLINE_OPS or is_buffer or op.kind == "length"
            ):
                stored.add(op)
            # A reduction that waited for its reader would keep its large operand alive that long.
            if self.target == "numpy" and not is_trivial and self._reduces_a_buffer(op) and op not in leading:
                stored.add(op)
        return stored

    def _reduces_a_buffer(self, op: Op) -> bool:
        return not self.is_large(op) and any(
            self.is_large(each) and each.operands for each in map(_viewed, op.operands)
        )

    def _grouped(self) -> list[list[Op]]:
        """The stored operations of each section. Small ones come first, so that large operands are free sooner."""
        done: set[Op] = set()
        groups = []
        for _, _, last in self.sections:
            small = [op for op in _in_order([last], set(done)) if op in self.stored and not self.is_large(op)]
            groups.append([op for op in _in_order([*small, last], done) if op in self.stored])
        return groups

    def _reads(self, op: Op) -> Iterator[Op]:
        for operand in op.operands:
            yield from [operand] * (operand in self.stored)
            if operand not in self.stored or SPELLINGS[operand.kind].is_borrowed:
                yield from self._reads(operand)

    def _reused(self) -> dict[Op, Op]:
        """For each large result, an array of its shape that nothing reads afterwards. Arguments are never stored."""
        order = [op for group in self.groups for op in group]
        last_reader = {read: op for op in order for read in self._reads(op)}
        free: list[Op] = []
        reused = {}
        for op in order:
            dying = [read for read in dict.fromkeys(self._reads(op)) if last_reader[read] is op]
            dying = [read for read in dying if read.type == "real" and read not in self.results]
            dying = [read for read in dying if not SPELLINGS[read.kind].is_borrowed]
            # A scatter starts from its first operand, so it can overwrite nothing else.
            is_scatter = op.kind in ("scatter", "overlay")
            own = [each for each in op.operands[: 1 if is_scatter else None] if each in dying]
            fitting = [each for each in own + free * (not is_scatter) if each.sizes == op.sizes]
            fitting = [each for each in fitting if self.is_there(each, op) and op not in self.homes]
            if fitting and SPELLINGS[op.kind].into and op.type == "real" and self.is_large(op):
                reused[op] = fitting[0]
            free = [each for each in dying + free if each is not reused.get(op)]
        return reused

    def _name_the_rest(self) -> None:
        """A step that only leads to the next one, in the same array, shares its name."""
        for (_, section, _), group in zip(self.sections, self.groups, strict=True):
            leads_to = {
                buffer: op
                for op in group
                if (buffer := self.reused.get(op)) in group and self.uses[buffer] == op.operands.count(buffer)
            }
            for op in group:
                last = op
                while last not in self.names and last in leads_to:
                    last = leads_to[last]
                if last not in self.names:
                    name = self._described(last)
                    self.names[last] = self.fresh(name if name and name.isidentifier() else f"{section}_part")
                self.names[op] = self.names[last]

    def _described(self, op: Op) -> str | None:
        """A name that says how the value is made, such as `x_minus_mu`, if there is a short one."""
        if op in self.names or not op.operands:
            name = self.names.get(op) or str(dict(op.details).get("text"))
            return name if name.isidentifier() or name.isdigit() else None
        noun = SPELLINGS[op.kind].noun
        if op.kind == "length":
            return noun.format(**dict(op.details))
        names = [self._described(each) if f"{{{n}}}" in noun else "" for n, each in enumerate(op.operands[:2])]
        if len(names) == 1 and noun != "{0}" and (names[0] is None or len(noun.format(*names)) > LONGEST_NAME):
            # The exponential of a shifted x is named after x.
            names = [self._described(each) for each in op.operands[0].operands[:1]] or [None]
        name = noun.format(*names)
        return None if None in names or len(name) > LONGEST_NAME else re.sub("^1_", "one_", name)


def _viewed(op: Op) -> Op:
    return _viewed(op.operands[0]) if SPELLINGS[op.kind].is_view and op.operands else op


def _in_order(roots: Sequence[Op], done: set[Op]) -> Iterator[Op]:
    """Each operation after its operands, skipping those in `done` and adding to it."""
    stack = [(op, False) for op in reversed(roots)]
    while stack:
        op, ready = stack.pop()
        if ready:
            yield op
        elif op not in done:
            done.add(op)
            stack += [(op, True), *((operand, False) for operand in reversed(op.operands))]
