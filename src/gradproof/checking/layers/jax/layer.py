"""A JAX function as a layer that takes and gives tensors."""

from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from types import MethodType
from typing import Any

import jax
import numpy as np
import optree
import torch
from torch import Tensor

from gradproof.checking.layers.base import Bridge
from gradproof.checking.layers.jax.arrays import as_array, jax_dtype
from gradproof.checking.layers.jax.function import applied
from gradproof.checking.layers.jax.jaxprs import reading
from gradproof.checking.layers.jax.program import Like, Program
from gradproof.checking.layers.jax.trees import arrays_in
from gradproof.checking.layers.pytorch.values.arguments import NAMESPACE
from gradproof.checking.layers.pytorch.values.names import name_of
from gradproof.checking.layers.pytorch.values.nests import ATOMS
from gradproof.checking.numerics.tensors import dtype_name, is_inexact

MOST_PROGRAMS = 128
"""Of one layer. Each holds compiled code."""


class JaxLayer(Bridge):
    def __init__(self, function: Callable[..., Any], has_reference: bool) -> None:
        """An output under `stop_gradient` is taken for a constant, unless there is a reference to say what it is."""
        self.__wrapped__, self.__name__ = function, name_of(function)
        self.omitted = {}
        self.weak: set[int] = set()
        """Counting the tensors of a call, those that stand for weakly typed arrays. These widen nothing."""
        self.is_shown = jax.default_backend() == "cpu"  # Other devices round products in ways that no jaxpr shows.
        self._has_reference, self._x64 = has_reference, bool(jax.config.jax_enable_x64)  # type: ignore[attr-defined]
        self._programs = OrderedDict[Hashable, Program]()
        self._references: dict[Hashable, JaxReference] = {}
        self._variant: str | None = None

    def __call__(self, *args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
        leaves, structure = flattened(args, kwargs)
        traced = [k for k, leaf in enumerate(leaves) if isinstance(leaf, Tensor)]
        program = self._program(structure, leaves, traced)
        # Labels and masks may be wanted as values, as those in `nondiff_argnums` are.
        if not program.traced and (floating := [k for k in traced if is_inexact(leaves[k])]) != traced:
            error, traced, program = program.untraceable, floating, self._program(structure, leaves, floating)
            program.untraceable = error
        tracked = None if self._has_reference else program.tracked
        outputs = applied(getattr(program, self._variant)() if self._variant else program, *(leaves[k] for k in traced))
        return tuple(y.detach() if tracked and not tracked[k] else y for k, y in enumerate(outputs))

    def _program(self, structure: Any, leaves: list[Any], traced: list[int]) -> Program:
        """The function of the leaves at `traced`, with the others as they are now."""
        key = structure, *((*map(int, x.shape), x.dtype) if k in traced else _identity(x) for k, x in enumerate(leaves))
        if key not in self._programs:
            held = [None if k in traced else _constant(x) for k, x in enumerate(leaves)]
            tensors = [k for k, leaf in enumerate(leaves) if isinstance(leaf, Tensor)]
            weak = {k for count, k in enumerate(tensors) if count in self.weak}

            def function(*arrays: Any) -> list[Any]:
                given = dict(enumerate(held)) | dict(zip(traced, arrays, strict=True))
                args, kwargs = structure.unflatten(_weakened(x) if k in weak else x for k, x in given.items())
                return arrays_in(_copied(self.__wrapped__)(*args, **kwargs))

            self._programs[key] = self._build(function, [leaves[k] for k in traced])
            if len(self._programs) > MOST_PROGRAMS:
                self._programs.popitem(last=False)
        self._programs.move_to_end(key)
        return self._programs[key]

    def _build(self, function: Callable[..., Any], tensors: Sequence[Tensor]) -> Program:
        return Program(function, *self._like(tensors, [x.dtype for x in tensors]))

    def _like(self, tensors: Sequence[Tensor], dtypes: Sequence[torch.dtype]) -> tuple[list[Like], bool]:
        """What is traced, and whether that needs JAX's 64-bit types."""
        x64 = self._x64 or any(dtype in (torch.float64, torch.complex128) for dtype in dtypes)
        with jax.enable_x64(x64):
            found = [jax.dtypes.canonicalize_dtype(jax_dtype(dtype)) for dtype in dtypes]
        return [Like(tuple(map(int, x.shape)), dtype) for x, dtype in zip(tensors, found, strict=True)], x64

    @contextmanager
    def running(self, variant: str) -> Iterator[None]:
        usual, self._variant = self._variant, variant
        try:
            yield
        finally:
            self._variant = usual

    def reference(self, function: Callable[..., Any], dtypes: Sequence[torch.dtype]) -> "JaxReference":
        key = id(function), *dtypes
        if key not in self._references:
            self._references[key] = JaxReference(function, dtypes)
        return self._references[key]

    def has_dtype(self, dtype: torch.dtype) -> bool:
        return bool(jax.dtypes.canonicalize_dtype(jax_dtype(dtype)) == jax_dtype(dtype))

    def dtype(self, dtype: torch.dtype) -> np.dtype[Any]:
        return jax_dtype(dtype)

    def literal(self, numbers: str, dtype: torch.dtype) -> str:
        return f"jnp.array({numbers}, {dtype_name(dtype)!r})"


class JaxReference(JaxLayer):
    """It is traced in float64. But random numbers depend on their dtype, and some code takes only its own; that is
    traced in the layer's `dtypes`, and widened primitive by primitive."""

    def __init__(self, function: Callable[..., Any], dtypes: Sequence[torch.dtype]) -> None:
        super().__init__(function, has_reference=True)
        self._floating = [dtype for dtype in dtypes if dtype.is_floating_point or dtype.is_complex]

    def _build(self, function: Callable[..., Any], tensors: Sequence[Tensor]) -> Program:
        wide = Program(function, *self._like(tensors, [x.dtype for x in tensors]), "as traced")
        if wide.traced and not reading.draws(wide.traced.jaxpr.jaxpr):
            return wide
        theirs = iter(self._floating)
        dtypes = [next(theirs, x.dtype) if is_inexact(x) else x.dtype for x in tensors]
        narrow = Program(function, *self._like(tensors, dtypes), "widened")
        return narrow if narrow.traced else wide


def flattened(args: Sequence[Any], kwargs: Any) -> tuple[list[Any], Any]:
    return optree.tree_flatten((args, kwargs), none_is_leaf=True, namespace=NAMESPACE)  # type: ignore[arg-type]


def _copied(function: Any) -> Any:
    """A model that is a pytree may update its own state, and then does so to a copy."""
    if isinstance(function, MethodType):
        return MethodType(function.__func__, _copied(function.__self__))
    return jax.tree.map(lambda leaf: leaf, function)


def _weakened(array: Any) -> Any:
    return jax.lax.convert_element_type_p.bind(array, new_dtype=array.dtype, weak_type=True, sharding=None)


def _identity(leaf: Any) -> object:
    if isinstance(leaf, Tensor):
        return leaf.shape, leaf.dtype, tuple(leaf.flatten().tolist())
    return (type(leaf), leaf) if type(leaf) in ATOMS else id(leaf)


def _constant(leaf: Any) -> Any:
    return jax.device_put(as_array(leaf, jax_dtype(leaf.dtype))) if isinstance(leaf, Tensor) else leaf
