"""Running a jaxpr as torch operators, with each derivative rule left out.

A primitive without a row is run by JAX. To the recorder that is a hidden kernel: its result is a constant, which is
right for random numbers, and otherwise keeps the replay from being trusted.
"""

import functools
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax.extend.core import ClosedJaxpr, DropVar, Literal
from torch import Tensor

from gradproof.checking.layers.jax.arrays import as_array, as_tensor, is_inexact, is_key, torch_dtype
from gradproof.checking.layers.jax.jaxprs import reading
from gradproof.checking.layers.jax.jaxprs.primitives import PRIMITIVES
from gradproof.checking.numerics import policy
from gradproof.checking.numerics.tensors import shortest

Values = list[Any]
"""Tensors, and JAX arrays for what torch cannot hold."""

CALLS = {
    "closed_call": "call_jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_partitioning": "call",
    "custom_vjp_call": "call_jaxpr",
    "custom_vmap_call": "call",
    "jit": "jaxpr",
    "linear_call": "callee",
    "remat2": "jaxpr",
    "remat_opt": "fwd_jaxpr",
}
"""The primitives that only call a jaxpr, and the parameter that holds it."""
BITS = (torch.uint16, torch.uint32, torch.uint64)
"""torch can hold these, but not compute with them."""


class TooLong(Exception):
    """The run was given up."""


class Interpreter:
    """For one run. With `wide`, all that is floating is in double precision. With `as_typed`, a number is the
    shortest that rounds to it, for a person to read."""

    def __init__(self, wide: bool = False, as_typed: bool = False) -> None:
        self.wide, self.as_typed = wide, as_typed
        self._primitives = self._tests = 0
        self._control: dict[str, Callable[..., Values]] = {
            "cond": self._cond,
            "custom_linear_solve": self._solve,
            "scan": self._scan,
            "while": self._while,
        }

    def run(self, closed: Any, operands: Sequence[Any]) -> Values:
        jaxpr, constants = (closed.jaxpr, closed.consts) if isinstance(closed, ClosedJaxpr) else (closed, ())
        values = dict(zip(jaxpr.invars, operands, strict=True))
        values |= {name: self._held(each, name.aval) for name, each in zip(jaxpr.constvars, constants, strict=True)}
        last = {name: k for k, each in enumerate(jaxpr.eqns) for name in each.invars if type(name) is not Literal}
        last |= {name: -1 for name in jaxpr.outvars if type(name) is not Literal}

        def read(name: Any) -> Any:
            return self._held(name.val, name.aval) if type(name) is Literal else values[name]

        for k, equation in enumerate(jaxpr.eqns):
            if not all(isinstance(name, DropVar) for name in equation.outvars):
                results = self._apply(equation, list(map(read, equation.invars)))
                for name, y in zip(equation.outvars, results, strict=True):
                    values[name] = y.to(self.dtype(name.aval)) if isinstance(y, Tensor) else self._held(y, name.aval)
            for name in equation.invars:
                if type(name) is not Literal and last[name] == k:
                    values.pop(name, None)
        return list(map(read, jaxpr.outvars))

    def dtype(self, aval: Any) -> torch.dtype | None:
        dtype = torch_dtype(aval.dtype)
        if self.wide and dtype and is_inexact(aval.dtype):
            return torch.complex128 if dtype.is_complex else torch.float64
        return dtype

    def _held(self, array: Any, aval: Any) -> Any:
        if (dtype := self.dtype(aval)) is None:
            return array
        values = np.asarray(array, aval.dtype)
        if values.ndim or dtype in BITS or dtype.itemsize == 1:
            return as_tensor(values).to(dtype)
        number = values.item()
        if self.as_typed and type(number) is float and not number.is_integer():
            number = shortest(number, lambda short: values.dtype.type(short).item())
        return torch.full((), number, dtype=dtype)

    def _apply(self, equation: Any, operands: Values) -> Sequence[Any]:
        name, given = equation.primitive.name, equation.params
        self._primitives += 1
        if self._primitives > policy.MOST_PRIMITIVES or self._tests > policy.MOST_TESTS:
            raise TooLong
        if name in CALLS and not _only_draws(equation):
            return self.run(given[CALLS[name]], operands)
        if name in self._control:
            return self._control[name](operands, **given)
        if name not in PRIMITIVES and (expanded := _expanded(equation)):
            return self.run(expanded, operands)
        dtypes = [self.dtype(each.aval) for each in (*equation.outvars, *equation.invars)]
        if name in PRIMITIVES and not any(dtype is None or dtype in BITS for dtype in dtypes):
            with suppress(RuntimeError):
                found = PRIMITIVES[name](*operands, **given, to=dtypes[0])
                return [found] if isinstance(found, Tensor) else found
        return _in_jax(equation, operands)

    def _cond(self, operands: Values, *, branches: Sequence[Any], **_: Any) -> Values:
        return self.run(branches[int(operands[0])], operands[1:])

    def _solve(self, operands: Values, *, const_lengths: Any, jaxprs: Any, **_: Any) -> Values:
        start = const_lengths.matvec + const_lengths.vecmat
        return self.run(jaxprs.solve, [*operands[start : start + const_lengths.solve], *operands[sum(const_lengths) :]])

    def _scan(
        self, operands: Values, *, jaxpr: Any, length: int, num_consts: int, num_carry: int, **given: Any
    ) -> Values:
        constants, carry = operands[:num_consts], operands[num_consts : num_consts + num_carry]
        sequences, order = [list(x) for x in operands[num_consts + num_carry :]], -1 if given["reverse"] else 1
        steps = []
        for step in range(length)[::order]:
            results = self.run(jaxpr, [*constants, *carry, *(x[step] for x in sequences)])
            carry = results[:num_carry]
            steps.append(results[num_carry:])
        if not steps:
            return [*carry, *(np.zeros((0, *y.shape), y.dtype) for y in jaxpr.out_avals[num_carry:])]
        stacked = [list(each) for each in zip(*steps[::order], strict=True)]
        return [*carry, *(torch.stack(ys) if isinstance(ys[0], Tensor) else jnp.stack(ys) for ys in stacked)]

    def _while(self, operands: Values, *, cond_jaxpr: Any, body_jaxpr: Any, cond_nconsts: int, **given: Any) -> Values:
        start = cond_nconsts + given["body_nconsts"]
        tested, constants, carry = operands[:cond_nconsts], operands[cond_nconsts:start], operands[start:]
        # The recorder counts the booleans that are read, to know a solver. A loop that only counts reads a number.
        counts = reading.counts(cond_jaxpr)
        while True:
            (going,) = self.run(cond_jaxpr, [*tested, *carry])
            if not (going.sum() if counts else going.any()).item():
                return carry
            self._tests += not counts
            results = self.run(body_jaxpr, [*constants, *carry])
            # Under `vmap`, each sample has a test of its own.
            pairs = zip(results, carry, strict=True)
            carry = [a.where(going[(..., *[None] * (a.ndim - going.ndim))], b) if going.ndim else a for a, b in pairs]


def _only_draws(equation: Any) -> bool:
    """Such a call is compiled once, where its dozens of primitives would each be."""
    dtypes = [name.aval.dtype for name in equation.invars if type(name) is not Literal]
    return equation.primitive.name == "jit" and bool(dtypes) and all(map(is_key, dtypes))


def _in_jax(equation: Any, operands: Values) -> Sequence[Any]:
    pairs = zip(operands, equation.invars, strict=True)
    arrays = [jnp.asarray(as_array(x, name.aval.dtype)) if isinstance(x, Tensor) else x for x, name in pairs]
    found: Values = _jitted(equation.primitive, *equation.params.items())(*arrays)
    return found


@functools.lru_cache(maxsize=256)
def _jitted(primitive: Any, *parameters: tuple[str, Any]) -> Any:
    """Bound eagerly, some primitives compile at each call."""

    def function(*arrays: Any) -> Values:
        found = primitive.bind(*arrays, **primitive.get_bind_params(dict(parameters)))
        return list(found) if primitive.multiple_results else [found]

    return jax.jit(function)


@functools.lru_cache(maxsize=256)
def _expanded(equation: Any) -> Any:
    """The jaxpr of a primitive that is itself written in JAX, as those of libraries are; otherwise None.

    For a Pallas kernel, that is the loop over its grid which interpret mode runs.
    """
    primitive, given = equation.primitive, dict(equation.params)
    with suppress(Exception):
        function = primitive.impl
        if primitive.name == "pallas_call":
            from jax._src.pallas.hlo_interpreter import pallas_call_hlo_interpret as function

            del given["interpret"]
        elif getattr(function, "func", function).__module__.startswith("jax."):
            return None
        like = [jax.ShapeDtypeStruct(name.aval.shape, name.aval.dtype) for name in equation.invars]
        found = jax.make_jaxpr(functools.partial(function, **given))(*like)
        return None if any(each.primitive is primitive for each in found.eqns) else found
    return None
