"""A JAX function of arrays of fixed shapes, and the functions that JAX's transformations make of it."""

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from functools import cached_property
from typing import Any, Literal

import jax
import jax.numpy as jnp
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake

from gradproof.checking.layers.base import NoForwardMode
from gradproof.checking.layers.jax.arrays import as_array, as_tensor, is_inexact
from gradproof.checking.layers.jax.jaxprs import reading
from gradproof.checking.layers.jax.jaxprs.interpreter import Interpreter, TooLong
from gradproof.checking.layers.pytorch.tape.operators import is_watched
from gradproof.checking.numerics import policy
from gradproof.checking.numerics.tensors import LARGE, Tensors

Function = Callable[..., list[Any]]
Like = jax.ShapeDtypeStruct
Positions = tuple[int, ...]
Reference = Literal["as traced", "widened", None]

QUICKLY = {
    "xla_backend_optimization_level": 0,
    "xla_cpu_use_fusion_emitters": False,
    "xla_cpu_parallel_codegen_split_count": 1,
}
"""A small program takes far longer to compile than all its runs do. These options spare the optimising of loops."""


class Program:
    """It runs under `jit` if it can be traced, and eagerly if not.

    While torch's operators are watched, it runs as those. A reference always does, which spares compiling it.
    """

    def __init__(
        self,
        function: Function,
        like: Sequence[Like],
        x64: bool,
        reference: Reference = None,
        eager: bool = False,
    ) -> None:
        self.function, self.like, self.x64, self.reference, self.eager = function, list(like), x64, reference, eager
        self.untraceable: Exception | None = None
        """What it raises under `jit`, or would if it were given all its arrays."""
        self._derived: dict[Hashable, Program] = {}
        self._is_long = False

    @contextmanager
    def _setting(self) -> Iterator[None]:
        # A check steps outside domains on purpose, and judges NaN itself.
        with jax.enable_x64(self.x64), jax.debug_nans(False), jax.debug_infs(False), jax.transfer_guard("allow"):
            yield

    @cached_property
    def traced(self) -> Any:
        """None if it is to run eagerly."""
        try:
            # A function of its own, since JAX would remember a trace from before an edit.
            with self._setting(), jax.disable_jit(False):
                return None if self.eager else jax.jit(lambda *arrays: self.function(*arrays)).trace(*self.like)
        except Exception as error:
            self.untraceable = error
            return None

    @cached_property
    def _compiled(self) -> Any:
        lowered = self.traced.lower()
        if all(math.prod(x.shape) <= LARGE for x in (*self.like, *self.traced.jaxpr.out_avals)):
            with suppress(jax.errors.JaxRuntimeError):  # Another version of XLA has other options.
                return lowered.compile(QUICKLY)
        return lowered.compile()

    def run(self, tensors: Sequence[Tensor]) -> Tensors:
        with self._setting(), jax.disable_jit(False) if self.traced else nullcontext():
            if (self.reference or is_watched()) and self._is_readable and not self._is_long:
                interpreter = Interpreter(self.reference == "widened", as_typed=any(map(is_fake, tensors)))
                given = [x.to(interpreter.dtype(like)) for x, like in zip(tensors, self.like, strict=True)]
                with suppress(TooLong):
                    return [y.clone() for y in interpreter.run(self.traced.jaxpr, given)]
                self._is_long = True
            arrays = [as_array(x, like.dtype) for x, like in zip(tensors, self.like, strict=True)]
            found = self._compiled(*arrays) if self.traced else self.function(*map(jax.device_put, arrays))
            return list(map(as_tensor, found))

    @cached_property
    def _is_readable(self) -> bool:
        return bool(self.traced) and not reading.mutates(self.traced.jaxpr.jaxpr)

    @cached_property
    def tracked(self) -> list[bool] | None:
        """For each output, whether it is meant to have a gradient. None if that cannot be read."""
        floating = [is_inexact(x.dtype) for x in self.like]
        return reading.tracked(self.traced.jaxpr.jaxpr, floating) if self._is_readable else None

    @cached_property
    def _rules(self) -> list[Any]:
        return reading.own_rules(self.traced.jaxpr.jaxpr) if self.traced else []

    @property
    def has_forward_rule(self) -> bool:
        return any(rule.primitive.name == "custom_jvp_call" for rule in self._rules)

    @property
    def may_iterate(self) -> bool:
        return any(map(reading.iterates, self._jaxprs))

    @property
    def _jaxprs(self) -> list[Any]:
        """Its own, and those of the derivatives that have been taken."""
        return [each.traced.jaxpr.jaxpr for each in (self, *self._derived.values()) if each.traced]

    @property
    def may_see_zeros(self) -> bool:
        """Whether a rule may be told which cotangents are zero and which arguments are frozen."""
        return not self.traced or any(rule.params["symbolic_zeros"] for rule in self._rules)

    @property
    def may_batch_itself(self) -> bool:
        """Whether `vmap` of it may run other code than JAX's own rules for its primitives."""
        return any(map(reading.batches_itself, self._jaxprs))

    def _derive(self, key: Hashable, function: Function, like: Sequence[Like], eager: bool = False) -> "Program":
        if key not in self._derived:
            self._derived[key] = Program(function, like, self.x64, self.reference, eager or not self.traced)
        return self._derived[key]

    def _of(self, wanted: Positions, used: Positions, arrays: Sequence[Any]) -> Callable[..., tuple[Any, Any]]:
        """From the arguments at `wanted` to the `used` outputs, and beside them all outputs."""

        def function(*varied: Any) -> Any:
            outputs = self.function(*(dict(enumerate(arrays)) | dict(zip(wanted, varied, strict=True))).values())
            return [outputs[k] for k in used], outputs

        return function

    def pullback(self, wanted: Positions, used: Positions, outputs: Sequence[Like]) -> "Program":
        """From the arguments and the cotangents of `used`, to the gradients of `wanted` and the outputs under `vjp`.

        A complex cotangent or gradient in JAX is the conjugate of torch's.
        """
        count = len(self.like)

        def function(*arrays: Any) -> list[Any]:
            varied = [arrays[k] for k in wanted]
            _, pull, values = jax.vjp(self._of(wanted, used, arrays[:count]), *varied, has_aux=True)
            return [*(g.conj() for g in pull([v.conj() for v in arrays[count:]])), *values]

        return self._derive(("pullback", wanted, used), function, [*self.like, *(outputs[k] for k in used)])

    def pushforward(self, wanted: Positions, used: Positions) -> "Program":
        """From the arguments and the tangents of `wanted`, to those of `used`."""
        count = len(self.like)

        def function(*arrays: Any) -> list[Any]:
            varied = tuple(arrays[k] for k in wanted)
            return list(jax.jvp(self._of(wanted, used, arrays[:count]), varied, arrays[count:], has_aux=True)[1])

        program = self._derive(("pushforward", wanted), function, [*self.like, *(self.like[k] for k in wanted)])
        found = reading.equations(program.traced.jaxpr.jaxpr) if program.traced else ()
        if any(each.primitive.name == "custom_lin" for each in found):
            raise NoForwardMode
        return program

    def batched(self, axes: Sequence[int | None], size: int) -> "Program":
        like = [
            x if axis is None else Like((*x.shape[:axis], size, *x.shape[axis:]), x.dtype)
            for x, axis in zip(self.like, axes, strict=True)
        ]
        return self._derive(("batched", *axes, size), jax.vmap(self.function, tuple(axes)), like)

    def eagerly(self) -> "Program":
        return self._derive("eagerly", self.function, self.like, eager=True)

    def repeated(self) -> "Program":
        """The second of two calls. It is traced after the first, as the backward pass is."""
        return self._derive("repeated", lambda *arrays: [self.function(*arrays) for _ in range(2)][1], self.like)

    def interleaved(self) -> "Program":
        """With a second call, at other values, between each forward pass and its backward pass."""

        def function(*arrays: Any) -> list[Any]:
            outputs = self.function(*arrays)
            self.function(*(jnp.roll(x, 1) * policy.OTHER_VALUES if is_inexact(x.dtype) else x for x in arrays))
            return outputs

        return self._derive("interleaved", function, self.like, eager=True)
