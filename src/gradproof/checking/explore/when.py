"""When a failure happens: the simplest condition that agrees with every size and kind of value tried."""

import itertools
from collections.abc import Callable, Iterator, Mapping

from gradproof.checking.explore.draw import BATCH, Draw
from gradproof.checking.explore.shrink import Shrinker
from gradproof.checking.explore.sizes import nearest

Condition = tuple[str, Callable[[int], bool]]
SIZES = (1, 2, 3, 4, 5, 6, 7, 8, 9, 12, 16, 17, 24, 32, 33)
MAX_TESTS = 24
"""The most sizes tried to tell apart the conditions that fit the first ones."""
MODULI = (2, 4, 8, 16, 32, 64, 128, 256, 512, 1024, 3, 5, 6, 7, 10, 12)
MIN_WITNESSES = 2


def when(shrinker: Shrinker, plain: Draw) -> list[str]:
    """A line for the message, or none if the failure is there at all ordinary sizes and values."""
    clauses = [_size_clause(shrinker, plain, name) for name in plain.sizes]
    if plain.batch_axes != shrinker.base.batch_axes:
        clauses.append(f"... is {plain.batch_axes} axes")
    # "N differs from H" and "H differs from N" are one clause.
    sizes = list({frozenset(clause.split()): clause for clause in reversed(clauses) if clause}.values())[::-1]
    sources = {source.name: source for source in shrinker.maker.sources}
    special = [name for name, kind in plain.kinds.items() if kind != shrinker.base.kinds[name]]
    values = [f"{name} {sources[name].phrase(plain.kinds[name])}" for name in special]
    if not special and shrinker.failure.draw != shrinker.runner.space.example:
        values = [f"{name} {sources[name].change}" for name in shrinker.needed_changes(plain)]
    parts = [f"only when {' and '.join(sizes)}"] * bool(sizes) + [f"when {' and '.join(values)}"] * bool(values)
    return [f"fails {', and '.join(parts)}"] if parts else []


def _size_clause(shrinker: Shrinker, plain: Draw, name: str) -> str:
    options, own = shrinker.maker.axes[name], plain.sizes[name]
    others = {other: size for other, size in plain.sizes.items() if other != name}
    fails = {own: True}
    tried = {own}

    def observe(wanted: int) -> None:
        if (size := nearest(options, wanted)) not in tried:
            tried.add(size)
            if verdict := shrinker.verdict(plain.with_sizes({name: size})):
                fails[size] = isinstance(verdict, Draw)

    for size in (1, 2, 3, 4, 8, own - 1, own + 1, *others.values(), 16, 64):
        observe(size)
    if all(fails.values()):
        return ""
    reach = max(2 * own, 64) + 2
    for size in (*SIZES, 2 * own - 2, 2 * own - 1, 2 * own, 2 * own + 1):
        observe(size)
    label = "the batch" if name == BATCH else name
    for _ in range(MAX_TESTS):
        fitting = [each for each in _conditions(label, fails, others) if all(map(_agrees(each), fails.items()))]
        if not fitting:
            break
        # Try the size on which the simplest condition and its rivals disagree, then those beside its edges.
        (text, holds), rivals = fitting[0], fitting[1:]
        untried = [size for size in range(1, reach) if size in options and size not in tried]
        telling = [size for size in untried if any(rival(size) != holds(size) for _, rival in rivals)]
        if not telling:
            return text if _is_borne_out(text, fails) else ""
        observe(telling[len(telling) // 2])
    first = min(size for size, failed in fails.items() if failed)
    below = [size for size in fails if size < first]
    return f"{label} is above {max(below)}" if len(below) >= len(SIZES) // 2 else ""


def _agrees(condition: Condition) -> Callable[[tuple[int, bool]], bool]:
    # At size 1 many gradients vanish, and the fault with them.
    return lambda seen: condition[1](seen[0]) == seen[1] or seen == (1, False)


def _is_borne_out(text: str, fails: Mapping[int, bool]) -> bool:
    return "multiple" not in text or min(sum(fails.values()), len(fails) - sum(fails.values())) >= MIN_WITNESSES


def _conditions(name: str, fails: Mapping[int, bool], others: Mapping[str, int]) -> Iterator[Condition]:
    """Simplest first. A threshold lies between the sizes seen, so both of its ends are candidates."""
    failing = [size for size, failed in fails.items() if failed]
    low, high = min(failing), max(failing)
    below = max((size for size in fails if size < low), default=low - 1)
    above = min((size for size in fails if size > high), default=high + 1)
    for other, size in others.items():
        if size > 1:
            yield f"{name} differs from {other}", size.__ne__
            yield f"{name} equals {other}", size.__eq__
    yield f"{name} is {low}", low.__eq__
    for edge in dict.fromkeys((below, low - 1)):
        yield f"{name} is above {edge}", edge.__lt__
    for edge in dict.fromkeys((above, high + 1)):
        yield f"{name} is below {edge}", edge.__gt__
    for floor, modulus in itertools.product(dict.fromkeys((0, below, low - 1)), MODULI):
        start = f"{name} is above {floor} and" if floor else f"{name} is"
        text = "odd" if modulus == 2 else f"not a multiple of {modulus}"
        yield f"{start} {text}", lambda size, m=modulus, f=floor: size > f and size % m != 0  # type: ignore[misc]
        text = "even" if modulus == 2 else f"a multiple of {modulus}"
        yield f"{start} {text}", lambda size, m=modulus, f=floor: size > f and size % m == 0  # type: ignore[misc]
        if modulus > 2:
            text = f"one more than a multiple of {modulus}"
            yield f"{start} {text}", lambda size, m=modulus, f=floor: size > f and size % m == 1  # type: ignore[misc]
    yield f"{name} is not a power of two", lambda size: size.bit_count() != 1
