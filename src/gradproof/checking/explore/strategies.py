"""Hypothesis strategies over draws, and a way to sample them that leaves no trace."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any, TypeVar

import hypothesis
import torch
from hypothesis import strategies as st
from torch import Tensor

from gradproof.checking.explore.draw import BATCH, MAX_BATCH_AXES, Draw
from gradproof.checking.explore.makers import Maker, after_example, after_formula
from gradproof.checking.explore.sizes import ANY_SIZE, Axes, edges
from gradproof.checking.explore.sources import Outside
from gradproof.checking.explore.values import tempered
from gradproof.checking.layers.pytorch.against import as_formula
from gradproof.checking.layers.pytorch.prepare import prepare
from gradproof.errors import UsageError

T = TypeVar("T")
SEED_BITS = 12
DEFAULT_MAX_SIZE = 8


def _pick(draw: st.DrawFn, options: Sequence[T]) -> T:
    """One of the options, shrinking towards the first.

    It is drawn bit by bit. Hypothesis mixes constants from the loaded modules into every other primitive, and caches
    them on disk, so a run would depend on what else is imported.
    """
    bits, number = (len(options) - 1).bit_length(), 0
    for _ in range(bits):
        number = 2 * number + draw(_BIT)
    return options[number * len(options) >> bits]


_BIT = st.booleans()


@st.composite
def draws(draw: st.DrawFn, base: Draw, axes: Axes, kinds: Mapping[str, Sequence[str]], any_rank: bool) -> Draw:
    """Variations of `base`. Half of the sizes are edge sizes, and half of the tensors keep their kind."""
    sizes = {name: _pick(draw, options if draw(_BIT) else edges(options)) for name, options in axes.items()}
    changed = {name: _pick(draw, options) for name, options in kinds.items() if draw(_BIT)}
    batch_axes = _pick(draw, range(MAX_BATCH_AXES + 1)) if any_rank and BATCH in axes else base.batch_axes
    seed = base.seed + _pick(draw, range(2**SEED_BITS))
    return replace(base.with_sizes(sizes).with_kinds(tempered(changed)), seed=seed, batch_axes=batch_axes)


def sample(strategy: st.SearchStrategy[T], count: int, seed: int) -> list[T]:
    """Up to `count` examples: the same for the same seed, whatever the user's profile, and also inside a test."""
    # Hypothesis keeps the running test, its statistics and its reporter per thread.
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(_sample, strategy, count, seed).result()


def _sample(strategy: st.SearchStrategy[T], count: int, seed: int) -> list[T]:
    found: list[T] = []

    @hypothesis.seed(seed)
    @hypothesis.settings(
        hypothesis.settings.get_profile("default"),
        max_examples=count,
        database=None,
        deadline=None,
        derandomize=False,
        backend="hypothesis",
        phases=[hypothesis.Phase.generate],
        suppress_health_check=list(hypothesis.HealthCheck),
        verbosity=hypothesis.Verbosity.quiet,
    )
    @hypothesis.given(strategy)
    def collect(example: T) -> None:
        found.append(example)

    collect()
    return found


def _made(maker: Maker, max_size: int, finish: Callable[[list[Tensor]], T]) -> st.SearchStrategy[T]:
    if type(max_size) is not int or max_size < 1:
        raise UsageError(f"max_size must be a positive integer, not {max_size!r}")
    axes = {name: range(1, max_size + 1) if options is ANY_SIZE else options for name, options in maker.axes.items()}

    def make(draw: Draw) -> T:
        try:
            return finish(maker.make(draw))
        except Outside:
            hypothesis.reject()

    return draws(maker.ordinary, axes, {source.name: source.kinds for source in maker.sources}, True).map(make)


def formula_arguments(
    formula: Any,
    *,
    dtype: torch.dtype = torch.float64,
    device: torch.device | str = "cpu",
    max_size: int = DEFAULT_MAX_SIZE,
    sizes: Mapping[str, Any] | None = None,
) -> st.SearchStrategy[tuple[Tensor, ...]]:
    """Tuples of tensors, one for each argument of a formula, that meet its `assume`s. Inputs require grad.

    `formula` is anything that `derive` takes or returns. Each size is from 1 to `max_size`, or as `sizes` lists it,
    and `...` is 0 to 3 axes. The values are of the kinds that `explore` tries.
    """
    if (derivation := as_formula(formula)) is None:
        raise UsageError(f"expected a formula, not {formula!r:.60}")
    is_input = [argument.kind == "input" for argument in derivation.arguments]
    maker = after_formula(derivation, torch.empty(0, dtype=dtype, device=device), sizes)
    return _made(maker, max_size, lambda tensors: tuple(map(Tensor.requires_grad_, tensors, is_input)))


def arguments_like(
    *example: Any, shapes: str | None = None, max_size: int = DEFAULT_MAX_SIZE, sizes: Mapping[str, Any] | None = None
) -> st.SearchStrategy[tuple[Any, ...]]:
    """Tuples of arguments like the example's, with other values, and with other sizes where `shapes` names them."""
    call = prepare(lambda *_: None, example)
    wanted = [slot.tensor.requires_grad for slot in call.slots]

    def finish(tensors: list[Tensor]) -> tuple[Any, ...]:
        return tuple(call.arguments.fill(list(map(Tensor.requires_grad_, tensors, wanted)))[0])

    return _made(after_example(call, shapes, sizes), max_size, finish)
