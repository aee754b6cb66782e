"""`prove` and `trace`."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from gradproof.checking.api import conclude
from gradproof.checking.explore.api import Exploration, exploration, request_for, taking
from gradproof.checking.explore.spaces import Setting, spaces_for
from gradproof.checking.layers.pytorch.values.names import name_of
from gradproof.checking.prove.outcome import with_proofs
from gradproof.errors import UsageError, explained
from gradproof.results import Result

if TYPE_CHECKING:
    from gradproof.symbolic.derivation import Derivation


@taking(exploration)
def prove(explored: Exploration) -> Result:
    """Read the layer's forward and backward code as index notation, and prove each gradient for all sizes and values.

    It takes what `explore` takes, and runs that first: a proof says nothing of rounding, overflow or layouts. The
    result has `.proofs` by argument. A failure raises `GradientError`, and anything short of a proof `Inconclusive`.

    >>> import torch
    >>> prove(lambda x: x.tanh(), torch.linspace(-2, 2, 5), max_examples=10).proofs["x"].sizes
    ['x[N]']
    """
    __tracebackhide__ = True
    return conclude(proved(explored), explored.error)


def proved(explored: Exploration) -> Result:
    if not explored.result.passed:
        return explored.result
    if not explored.searches:
        raise UsageError("replay= checks one draw, and proves nothing; leave it out")
    from gradproof.checking.prove.prover import Prover, Refuted
    from gradproof.checking.prove.traced import require_torch

    require_torch(explored.searches[0].runner.space.bridge, "prove")
    started, proofs = time.monotonic(), []
    try:
        for search in explored.searches:
            with explained(explored.result.layer, Refuted), search.runner.space.call(search.start) as call:
                proofs.append(Prover(search.runner.space, search.start, call, explored.options).proofs())
        result = with_proofs(explored.result, proofs)
    except Refuted as refuted:
        result = refuted.reproduced(explored.said)
    return replace(result, seconds=explored.result.seconds + time.monotonic() - started)


def trace(
    layer: Callable[..., Any],
    /,
    *args: Any,
    shapes: str | None = None,
    inputs: Callable[..., Any] | None = None,
    sizes: Mapping[str, Any] | None = None,
    kwargs: Mapping[str, Any] | None = None,
    wrt: Sequence[Any] | None = None,
) -> "Derivation":
    """Read the forward pass of `layer(*args, **kwargs)` as a formula, and derive it. `shapes` names its sizes.

    Code that cannot be read raises `UsageError`, which names the operator and its line.

    >>> import torch
    >>> print(trace(lambda x, w: (x * w).tanh(), torch.ones(3, 4), torch.ones(4)).text)
    input x[N, H], w[H]
    <BLANKLINE>
    output y[n, h] = tanh(w[h] * x[n, h])
    <BLANKLINE>
    """
    from gradproof.checking.prove.traced import traced

    with explained(name_of(layer)):
        return traced(spaces_for(request_for(layer, args, kwargs, wrt, shapes, sizes, inputs, None), Setting()))
