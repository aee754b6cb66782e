"""Hypothesis strategies for the arguments of a layer."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import hypothesis
import torch
from hypothesis import strategies as st
from torch import Tensor

from gradproof.checking.explore.draw import BATCH, MAX_BATCH_AXES
from gradproof.checking.explore.makers import Maker, after_example, after_formula
from gradproof.checking.explore.sizes import ANY_SIZE
from gradproof.checking.explore.sources import Outside
from gradproof.checking.layers.pytorch.preparing.against import as_formula
from gradproof.checking.layers.pytorch.preparing.prepare import prepare
from gradproof.errors import UsageError

T = TypeVar("T")
DEFAULT_MAX_SIZE = 8


def _made(maker: Maker, max_size: int, finish: Callable[[list[Tensor]], T]) -> st.SearchStrategy[T]:
    if type(max_size) is not int or max_size < 1:
        raise UsageError(f"max_size must be a positive integer, not {max_size!r}")
    axes = {name: range(1, max_size + 1) if options is ANY_SIZE else options for name, options in maker.axes.items()}
    # Only a search can find out whether a layer is meant for the fringe.
    kinds = {each.name: [kind for kind in each.kinds if kind not in each.fringe] for each in maker.sources}

    @st.composite
    def arguments(draw: st.DrawFn) -> T:
        def choose(options: Sequence[Any]) -> Any:
            return draw(st.sampled_from(options))

        chosen = maker.taken(maker.ordinary.varied(choose, axes, kinds), axes)
        if BATCH in axes:
            chosen = replace(chosen, batch_axes=choose(range(MAX_BATCH_AXES + 1)))
        try:
            return finish(maker.make(chosen))
        except Outside:
            hypothesis.reject()

    return arguments()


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
