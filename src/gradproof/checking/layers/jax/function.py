"""A program as a torch function. Each of its derivatives is JAX's own, and is again such a function."""

import re
from typing import Any

import torch
from torch import Tensor

from gradproof.checking.layers.base import NoForwardMode
from gradproof.checking.layers.jax.arrays import jax_dtype
from gradproof.checking.layers.jax.jaxprs.reading import STOCK
from gradproof.checking.layers.jax.program import Like, Program
from gradproof.checking.numerics.tensors import is_inexact

NO_FORWARD_MODE = "forward-mode autodiff (jvp) to a custom_vjp"
NO_REVERSE_MODE = "Reverse-mode differentiation does not work"
NO_TRANSPOSE = re.compile(r"Transpose rule .* for '(\w+)' not implemented")
"""What JAX says of them."""


def applied(program: Program, *tensors: Tensor) -> tuple[Tensor, ...]:
    return Applied.apply(program, *tensors)  # type: ignore[no-untyped-call, no-any-return]


class Applied(torch.autograd.Function):
    """For the probes, its node has the `program`, and after a backward pass the `pullback` and the `values` in that."""

    @staticmethod
    def forward(program: Program, *tensors: Tensor) -> tuple[Tensor, ...]:
        return tuple(program.run(tensors))

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.program, *tensors = inputs
        ctx.outputs = [Like(tuple(map(int, y.shape)), jax_dtype(y.dtype)) for y in output]
        if ctx.program.reference == "widened":  # It gives other dtypes than were traced.
            ctx.outputs = ctx.program.traced.jaxpr.out_avals
        ctx.floating = tuple(k for k, y in enumerate(output) if is_inexact(y))
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*tensors)
        ctx.save_for_forward(*tensors)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        wanted = tuple(k for k, needed in enumerate(ctx.needs_input_grad[1:]) if needed)
        used = {k: v for k, v in enumerate(cotangents) if v is not None}
        ctx.pullback = ctx.program.pullback(wanted, tuple(used), ctx.outputs)
        try:
            found = applied(ctx.pullback, *ctx.saved_tensors, *used.values())
        except Exception as error:
            # What the plain call raises under `jit` too is no fault of a rule: the function cannot be traced.
            if NO_REVERSE_MODE in str(error) or type(error) is type(ctx.program.untraceable):
                raise NotImplementedError(str(error)) from error
            if (match := NO_TRANSPOSE.match(str(error))) and match[1] in STOCK:
                raise TypeError(f"a custom_jvp rule applies {match[1]} to a tangent, and has no transpose") from error
            raise
        gradients, ctx.values = dict(zip(wanted, found, strict=False)), found[len(wanted) :]
        return None, *map(gradients.get, range(len(ctx.program.like)))

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Tensor | None) -> tuple[Tensor | None, ...]:
        # Zeros stand for the tangents that are missing, so that one compiled program serves.
        pairs = enumerate(zip(ctx.saved_tensors, tangents, strict=True))
        seeds = {k: torch.zeros_like(x) if t is None else t for k, (x, t) in pairs if is_inexact(x)}
        try:
            found = ctx.program.pushforward(tuple(seeds), ctx.floating).run([*ctx.saved_tensors, *seeds.values()])
        except TypeError as error:
            if NO_FORWARD_MODE in str(error):
                raise NoForwardMode from error
            raise
        return tuple(map(dict(zip(ctx.floating, found, strict=True)).get, range(len(ctx.outputs))))

    @staticmethod
    def vmap(info: Any, axes: Any, program: Program, *tensors: Tensor) -> tuple[tuple[Tensor, ...], int]:
        return applied(program.batched(axes[1:], info.batch_size), *tensors), 0
