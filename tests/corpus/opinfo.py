"""PyTorch's own OpInfo samples as `Case`s, all correct. Needs expecttest.

Importing op_db freezes the torch.backends flags and loads another Hypothesis profile: give it its own process.
A sample is valid at its own values only (index ranges, SPD matrices, distance from poles), so `args` returns a
fresh copy of the same sample each time and `shapes` is None. PyTorch gradchecks the float64 samples; in lower
precision "correct" means the same derivative formula, not any particular accuracy.
"""

import copy
import dataclasses
import itertools
from collections.abc import Callable, Iterator

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils import _pytree as pytree

from tests.corpus.case import Case


def _marked(op, test: str, dtype: torch.dtype) -> bool:
    """Whether OpInfo skips this gradient test on CPU or expects it to fail."""
    decorators = op.get_decorators("TestBwdGradients", test, "cpu", dtype, {"op": op, "dtype": dtype})
    names = (getattr(d, "__qualname__", type(d).__name__) for d in decorators)
    return any(name == "expectedFailure" or name.startswith("skip.") for name in names)


def why_skipped(op, dtype: torch.dtype) -> str | None:
    if not op.supports_autograd:
        return "no autograd"
    if dtype not in op.supported_backward_dtypes("cpu") or not op.supports_dtype(dtype, "cpu"):
        return "dtype"
    if _marked(op, "test_fn_grad", torch.float64) or _marked(op, "test_fn_grad", dtype):
        return "marked"
    return None


def _is_variable(x) -> bool:
    return isinstance(x, torch.Tensor) and x.requires_grad


def _case(op, sample, name: str) -> Case | None:
    # torch.Size is a tuple, and would not survive flattening as one.
    leaves, spec = pytree.tree_flatten(
        (sample.input, sample.args, sample.kwargs), is_leaf=lambda x: isinstance(x, torch.Size)
    )
    slots = [i for i, x in enumerate(leaves) if _is_variable(x)]
    if not slots or any(leaves[i].layout != torch.strided for i in slots):
        return None

    def fn(*tensors):
        filled = list(leaves)
        for i, tensor in zip(slots, tensors, strict=True):
            filled[i] = tensor
        first, args, kwargs = pytree.tree_unflatten(filled, spec)
        out = sample.output_process_fn_grad(op.gradcheck_wrapper(op.get_op(), first, *args, **kwargs))
        if isinstance(out, torch.Tensor):
            return out
        return tuple(x for x in pytree.tree_leaves(out) if isinstance(x, torch.Tensor))

    def args():
        # deepcopy keeps strides and storage offsets, which clone does not.
        return tuple(copy.deepcopy(leaves[i].detach()).requires_grad_() for i in slots)

    twice = op.supports_gradgrad and not _marked(op, "test_fn_gradgrad", torch.float64)
    return Case(name, fn, args, order=2 if twice else 1, kind="opinfo")


def opinfo_cases(dtype: torch.dtype = torch.float64, per_op: int | None = None, ops=op_db) -> Iterator[Case]:
    """The first `per_op` (default: all) dense samples with a differentiable argument, for each usable op."""
    for op in ops:
        if why_skipped(op, dtype):
            continue
        with torch.random.fork_rng():
            torch.manual_seed(0)
            samples = list(op.sample_inputs("cpu", dtype, requires_grad=True))
        cases = (_case(op, s, f"{op.full_name}[{i}]") for i, s in enumerate(samples))
        yield from itertools.islice(filter(None, cases), per_op)


def spoiled(case: Case, spoil: Callable[[torch.Tensor], torch.Tensor]) -> Case | None:
    """The case with `spoil` applied to its first gradient; None where that changes next to nothing, or the gradient
    is not finite."""

    class Spoil(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.clone()

        @staticmethod
        def backward(ctx, dy):
            return spoil(dy)

    args = case.args()
    with torch.random.fork_rng():
        torch.manual_seed(0)
        outputs = [y for y in pytree.tree_leaves(case.fn(*args)) if _is_variable(y)]
        cotangents = [torch.randn_like(y) for y in outputs]
    if not outputs:
        return None
    (gradient,) = torch.autograd.grad(outputs, args[0], cotangents, allow_unused=True)
    if gradient is None or not (gradient := gradient.to_dense()).isfinite().all():
        return None
    if not ((spoil(gradient) != gradient) & (gradient.abs() > 1e-6)).any():
        return None
    return dataclasses.replace(case, fn=lambda x, *rest: case.fn(Spoil.apply(x), *rest), wrong=(0,), order=1)
