"""Probes: other ways of calling the layer, each of which must give the gradient that the plain call gave.

A probe is a generator of failures. To add one, write it and list it here.
"""

from collections.abc import Callable

from gradproof.checking.probes import for_jax
from gradproof.checking.probes.autocast import autocast
from gradproof.checking.probes.base import Baseline, Failures
from gradproof.checking.probes.batching import vmap
from gradproof.checking.probes.cotangents import grad_output_scale, unused_outputs
from gradproof.checking.probes.first import first_call
from gradproof.checking.probes.for_ranks import async_collectives
from gradproof.checking.probes.graphs import backward_twice, interleaved_calls, micro_batches, partial_grads
from gradproof.checking.probes.memory import large_offsets, out_of_bounds, unwritten_memory
from gradproof.checking.probes.strides import grad_output_layout, input_layout
from gradproof.checking.probes.writes import mutation

PROBES: dict[str, Callable[[Baseline], Failures]] = {
    probe.__name__: probe
    for probe in (
        first_call,
        unwritten_memory,
        mutation,
        micro_batches,
        backward_twice,
        grad_output_layout,
        grad_output_scale,
        unused_outputs,
        partial_grads,
        input_layout,
        interleaved_calls,
        out_of_bounds,
        large_offsets,
        autocast,
        vmap,
    )
}
JAX_PROBES: dict[str, Callable[[Baseline], Failures]] = {
    probe.__name__: probe
    for probe in (
        for_jax.value_under_vjp,
        grad_output_scale,
        for_jax.unused_outputs,
        for_jax.partial_grads,
        for_jax.jit,
        for_jax.interleaved_calls,
        for_jax.forward_mode,
        for_jax.vmap,
    )
}
SHARDED_PROBES = {async_collectives.__name__: async_collectives} | PROBES
NAMES = list(PROBES | SHARDED_PROBES | JAX_PROBES)
