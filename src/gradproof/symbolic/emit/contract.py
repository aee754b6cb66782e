"""Sums of products, without an intermediate larger than the job needs, and through BLAS where it fits."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain, permutations
from string import ascii_letters

from ..nodes import Index
from .magnitudes import excess, reach
from .program import Program, Signed, Value, by_age, magnitudes

Groups = dict[frozenset[Index], list[Signed]]


def contracted(
    program: Program,
    factors: Sequence[Signed],
    summed: Collection[Index],
    masks: Sequence[Value],
    paddings: Sequence[Value],
) -> Value:
    """Sum the product of real factors, counted where all masks are true. Every summed index is an axis of one.

    Paddings are masks too, outside which the factors that span them are zero already.
    """
    inner = [mask for mask in masks if any(index in summed for index in mask.axes)]
    padded = [mask for mask in paddings if any(index in summed for index in mask.axes)]
    outer = [mask for mask in (*masks, *paddings) if mask not in inner + padded]
    if inner or padded:
        total = _masked_product_summed(program, factors, summed, inner, padded)
    else:
        total = _product_summed(program, factors, summed) if factors else program.number("1")
    return program.kept(conjunction(program, outer), total) if outer else total


def _masked_product_summed(
    program: Program,
    factors: Sequence[Signed],
    summed: Collection[Index],
    masks: Sequence[Value],
    paddings: Sequence[Value],
) -> Value:
    values = [*(factor.value for factor in factors), *masks]
    everything = {index for value in values for index in value.axes}
    if masks and any(set(value.axes) == everything for value in values):
        whole = program.folded("*", factors) if factors else program.number("1")
        return program.reduced("sum", program.kept(conjunction(program, [*masks, *paddings]), whole), summed)

    # The whole product would be too large. A factor that spans a mask takes it; any other mask becomes a factor.
    operands = [program.cast(program.folded("*", [factor])) for factor in factors]
    spare = [mask for mask in masks if not any(set(mask.axes) <= set(value.axes) for value in operands)]
    may_leak = bool(paddings)
    for mask in masks:
        for n, value in enumerate(operands):
            if set(mask.axes) <= set(value.axes):
                operands[n] = program.kept(mask, value)
            else:
                may_leak = True
    total = _product_summed(program, [Signed(program.cast(value)) for value in (*operands, *spare)], summed)
    if not may_leak:
        return total
    parts = [*masks, *paddings, *map(_unpacked, operands)]
    return program.value(
        "unleaked", [total.op, *(part.op for part in parts)], "real", total.axes, path=_Path.of(parts, total.axes)
    )


@dataclass(frozen=True)
class _Path:
    """The subscripts of an einsum. Two are the same if they differ only in their letters."""

    terms: tuple[tuple[int, ...], ...]
    letters: str = field(compare=False)

    @classmethod
    def of(cls, operands: Sequence[Value], result: Sequence[Index]) -> "_Path":
        """In the formula's own letters, where they will do."""
        every = list(dict.fromkeys(index for value in operands for index in value.axes))
        letters = ""
        for index in every:
            spare = (each for each in ascii_letters if each not in letters and each not in [i.name for i in every])
            is_usable = len(index.name) == 1 and index.name in ascii_letters and index.name not in letters
            letters += index.name if is_usable else next(spare)
        return cls(
            tuple(tuple(map(every.index, axes)) for axes in (*(each.axes for each in operands), result)), letters
        )

    def __str__(self) -> str:
        *operands, result = ("".join(self.letters[n] for n in term) for term in self.terms)
        return f"{','.join(operands)}->{result}"


def _product_summed(program: Program, factors: Sequence[Signed], summed: Collection[Index]) -> Value:
    groups = _grouped(factors, summed)
    outside = [factor for axes in list(groups) if axes.isdisjoint(summed) for factor in groups.pop(axes)]
    operands = []
    for axes, group in groups.items():
        own = [index for index in axes if index in summed and sum(index in other for other in groups) == 1]
        operands.append(_summed_alone(program, group, own))
    while len(operands) > 2 and (nested := _nested_pair(operands)):
        for value in nested:
            operands.remove(value)
        own = [i for i in nested[1].axes if i in summed and not any(i in value.axes for value in operands)]
        operands.append(_summed_together(program, list(nested), own) if own else program.arithmetic("*", *nested))
    remaining = {index for value in operands for index in value.axes if index in summed}
    if remaining:
        operands = [_summed_together(program, operands, remaining)]
    return program.folded("*", [*outside, *map(Signed, operands)])


def _grouped(factors: Sequence[Signed], summed: Collection[Index]) -> Groups:
    """The factors by their axes. One joins a larger group if that makes the products less extreme."""
    groups: Groups = {}
    for factor in sorted(factors, key=lambda factor: by_age(factor.value)):
        groups.setdefault(frozenset(factor.value.axes), []).append(factor)
    allowed = reach(magnitudes(factors))

    def strain(option: Groups) -> float:
        inside = [group for axes, group in option.items() if not axes.isdisjoint(summed)]
        return sum(excess(magnitudes(group), allowed) for group in (*inside, chain(*inside)))

    def moves() -> Iterator[Groups]:
        for (small, group), (large, host) in permutations(groups.items(), 2):
            for n, factor in enumerate(group if small < large and not large.isdisjoint(summed) else ()):
                yield groups | {small: group[:n] + group[n + 1 :], large: [*host, factor]}

    while (now := strain(groups)) and strain(best := min(moves(), key=strain, default=groups)) < now:
        groups = {axes: group for axes, group in best.items() if group}
    return groups


def conjunction(program: Program, masks: Sequence[Value]) -> Value:
    first, *rest = masks
    return program.elementwise("and", "boolean", first, conjunction(program, rest)) if rest else first


def _summed_alone(program: Program, group: list[Signed], summed: list[Index]) -> Value:
    """Multiply factors of one shape, and sum what only they have. The last product is never stored."""
    plain = [factor for factor in group if not factor.inverted]
    if not summed or len(group) == 1 or not plain:
        return program.reduced("sum", program.folded("*", group), summed)
    allowed = reach(magnitudes(group))
    options = [(last, [*group[: group.index(last)], *group[group.index(last) + 1 :]]) for last in reversed(plain)]
    last, rest = min(options, key=lambda option: excess(magnitudes(option[1]), allowed))
    return _summed_together(program, [program.folded("*", rest), last.value], summed)


def _nested_pair(operands: list[Value]) -> tuple[Value, Value] | None:
    """Two operands whose product is no larger than one of them; the smallest such."""
    by_rank = sorted(operands, key=lambda value: len(value.axes))
    pairs = ((a, b) for n, b in enumerate(by_rank) for a in by_rank[:n] if set(a.axes) <= set(b.axes))
    return next(pairs, None)


def _summed_together(program: Program, operands: list[Value], summed: Collection[Index]) -> Value:
    operands = sorted(operands, key=by_age)
    every = list(dict.fromkeys(index for value in operands for index in value.axes))
    axes = program.laid_out(index for index in every if index not in summed)
    own = [[i for i in value.axes if sum(i in other.axes for other in operands) == 1] for value in operands]
    # BLAS adds a long vector up less accurately than einsum does.
    is_pair = len(operands) == 2 and len(summed) == 1 and bool(axes)
    if is_pair and max(map(len, own)) == 1:
        batch = [index for index in axes if index not in own[0] + own[1]]
        if all(own) or not batch:
            flip = all(own) and axes.index(own[0][0]) > axes.index(own[1][0])
            (left, rows), (right, columns) = list(zip(operands, own, strict=True))[:: -1 if flip else 1]
            views = program.aligned(left, [*batch, *rows, *summed]), program.aligned(right, [*batch, *summed, *columns])
            return program.value("@", views, "real", [*batch, *rows, *columns])
    if is_pair and all(value.axes == (*axes, *summed) for value in operands):
        return program.value("vecdot", [value.op for value in operands], "real", axes)
    kind = "contract" if len(operands) > 2 or any(own) else "einsum"
    if kind == "einsum" and operands[0].axes == operands[1].axes and len(summed) > 1 and every[-1] in summed:
        kind = "dots"
    operands = list(map(_unpacked, operands)) if all(own) else operands
    return program.value(kind, [value.op for value in operands], "real", axes, path=_Path.of(operands, axes))


def _unpacked(value: Value) -> Value:
    """A window as it is, for a reader that makes its own copy."""
    return Value(value.op.operands[0], value.axes) if value.op.kind == "packed" else value
