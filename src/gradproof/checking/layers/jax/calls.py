"""A call of a JAX function in terms of tensors."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from torch import Tensor

from gradproof.checking.layers.jax.layer import JaxLayer, flattened
from gradproof.checking.layers.jax.trees import ARRAYS, as_tensors, is_variable, named_leaves, objection
from gradproof.checking.layers.pytorch.values.names import argument_names
from gradproof.errors import UsageError

NUMBERS = (float, complex)
NUMBER = "it is a Python number; if it should get one, pass it as an array"
HELD = "the layer holds it; pass the model as an argument: check(lambda model, x: model(x), model, x)"


def bridged(
    function: Any, args: Sequence[Any], kwargs: Mapping[str, Any] | None, wrt: Any, has_reference: bool
) -> tuple[JaxLayer, list[Any], Any, Any]:
    """The layer, `args`, `kwargs` and `wrt`. `function` may be the layer of an earlier call."""
    layer = function if isinstance(function, JaxLayer) else JaxLayer(function, has_reference)
    leaves = jax.tree.leaves((list(args), kwargs))
    if any(isinstance(leaf, jax.core.Tracer) for leaf in leaves):
        raise UsageError("a check needs values, so call it outside jit, grad and vmap")
    # What a rule declares to have no gradient stays as it is, unless it is labels, which `explore` varies.
    declared = getattr(layer.__wrapped__, "nondiff_argnums", ())
    fixed = {k for k, arg in enumerate(args) if k in declared and (not isinstance(arg, ARRAYS) or is_variable(arg))}
    free = {k: arg for k, arg in enumerate(args) if k not in fixed}
    if not any(isinstance(leaf, ARRAYS) for leaf in leaves):  # As for jax.grad(f)(1.0).
        free = jax.tree.map(lambda leaf: jnp.asarray(leaf) if type(leaf) in NUMBERS else leaf, free)
    names = argument_names(layer, len(args))
    layer.omitted = _omitted(layer.__wrapped__, {names[k]: arg for k, arg in free.items()}, kwargs)
    made: list[tuple[Any, Tensor]] = []
    free, kwargs = as_tensors((free, dict(kwargs) if isinstance(kwargs, Mapping) else kwargs), made)
    args = [free.get(k, arg) for k, arg in enumerate(args)]
    weak = {id(x) for array, x in made if getattr(array, "weak_type", False) and is_variable(array)}
    tensors = [leaf for leaf in flattened(args, kwargs)[0] if isinstance(leaf, Tensor)]
    layer.weak = {k for k, x in enumerate(tensors) if id(x) in weak}
    if wrt is not None:
        entries: Sequence[Any] = [wrt] if isinstance(wrt, str | int | jax.Array | np.ndarray) else wrt
        wrt = [each for entry in entries for each in [x for array, x in made if array is entry] or [entry]]
    return layer, args, kwargs, wrt


def _omitted(function: Any, positional: dict[str, Any], kwargs: Any) -> dict[str, str]:
    """What a user may take to be judged, and why it is not. A number that is passed by keyword is an option."""
    held = named_leaves(getattr(function, "__self__", function), "self")
    found = {name: HELD for name, leaf in held if is_variable(leaf)}
    for argument, tree in (positional | dict(kwargs if isinstance(kwargs, Mapping) else {})).items():
        for name, leaf in named_leaves(tree, argument):
            if why := NUMBER if type(leaf) in NUMBERS and argument in positional else objection(leaf):
                found[name] = why
    return found
