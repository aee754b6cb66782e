"""Parallel layers, each beside its usual bugs. They are model-written and model-labelled."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.tensor import Partial, Replicate, Shard

from examples.sharded.collectives import enter, exchange, leave, lengths, paired, summed


def averaged(x):
    return summed(x) / dist.get_world_size()


def dropped(dy):
    """Right for as long as `contiguous` has nothing to do."""
    dist.all_reduce((dy := dy.clone()).contiguous())
    return dy


def on_the_first_rank(dy):
    dist.reduce(total := dy.clone(memory_format=torch.contiguous_format), 0)
    return dy if dist.get_rank() else total


def unless_last(dy):
    return dy if dist.get_rank() == dist.get_world_size() - 1 else summed(dy)


def column_parallel(x, w, enter=enter):
    return F.linear(enter(x), w)


def row_parallel(x, w, b, leave=leave):
    return leave(F.linear(x, w)) + b


def bias_on_the_first_rank(x, w, b):
    """The sum has it once, but the other ranks never learn its gradient."""
    return leave(F.linear(x, w) + b * (dist.get_rank() == 0))


def rms_norm(x, w):
    return F.rms_norm(x, w.shape, w, 1e-5)


def sequence_parallel_norm(x, w, enter=enter):
    return rms_norm(x, enter(w))


def batch_norm(x):
    return (x - x.mean(0)) / (x.var(0, correction=0) + 1e-5).sqrt()


def mean_of_rows(x):
    return summed(x.sum(0)) / sum(lengths(len(x)))


def synchronised_batch_norm(x, mean=mean_of_rows):
    """`mean` is what the backward pass takes over the rows of all ranks."""

    class Norm(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            centred = (wide := x.to(torch.promote_types(x.dtype, torch.float32))) - mean_of_rows(wide)
            scale = (mean_of_rows(centred**2) + 1e-5).rsqrt()
            ctx.save_for_backward(centred * scale, scale)
            return (centred * scale).to(x.dtype)

        @staticmethod
        def backward(ctx, dy):
            y, scale = ctx.saved_tensors
            return (dy - mean(dy.to(y.dtype)) - y * mean(dy * y)) * scale

    return Norm.apply(x)


def cross_entropy(logits, target):
    return F.cross_entropy(logits, target, reduction="none")


def vocabulary_parallel_cross_entropy(logits, target, bug=None):
    class Loss(torch.autograd.Function):
        @staticmethod
        def forward(ctx, logits):
            wide = logits.to(torch.promote_types(logits.dtype, torch.float32))
            width, rank = logits.shape[1], dist.get_rank()
            words, start = torch.arange(width, device=logits.device), sum(lengths(width)[:rank])
            peak = summed(F.pad(wide, (0, 1), value=-torch.inf).amax(1), dist.ReduceOp.MAX)
            shifted, hot = wide - peak[:, None], start + words == target[:, None]
            local = shifted.exp().sum(1)
            total = summed(local)
            loss = total.log() - summed(shifted.where(hot, 0).sum(1))
            if bug == "unmasked":  # Every rank takes the target to be one of its own words.
                hot = words == (target[:, None] - start).clamp(0, width - 1)
            if bug == "offset":  # As if all shards were as wide as this one.
                hot = rank * width + words == target[:, None]
            ctx.save_for_backward(shifted.exp() / (local if bug == "local" else total)[:, None], hot)
            return loss.to(logits.dtype)

        @staticmethod
        def backward(ctx, dy):
            softmax, hot = ctx.saved_tensors
            return (softmax - hot.to(softmax.dtype)) * dy[:, None]

    return Loss.apply(logits)


def prefix_sums(x):
    return x.tanh().cumsum(0)


def all_to_all(x, back=lambda dy: exchange(dy, 1, 0)):
    """Each rank trades its steps of all channels for all steps of some channels, as attention heads are traded."""
    return prefix_sums(paired(lambda x: exchange(x, 0, 1), back)(x))


@dataclass(frozen=True)
class Family:
    right: Callable
    bugs: dict[str, Callable]
    plain: Callable
    """The same on one process."""
    args: Callable
    """Of a dtype. No sharded axis divides by 2, 3 or 4."""
    inputs: list
    outputs: object


def normal(*shapes):
    return lambda dtype: [torch.randn(shape).to(dtype) for shape in shapes]


FAMILIES = {
    "column-parallel linear": Family(
        column_parallel,
        {
            "no all-reduce": partial(column_parallel, enter=torch.clone),
            "a mean in place of a sum": partial(column_parallel, enter=paired(torch.clone, averaged)),
            "a reduce to one rank": partial(column_parallel, enter=paired(torch.clone, on_the_first_rank)),
            "one rank skips the all-reduce": partial(column_parallel, enter=paired(torch.clone, unless_last)),
        },
        F.linear,
        normal((4, 6), (7, 6)),
        [Replicate(), Shard(0)],
        Shard(1),
    ),
    "row-parallel linear": Family(
        row_parallel,
        {
            "no all-reduce": partial(row_parallel, leave=torch.clone),
            "an all-reduce in both passes": partial(row_parallel, leave=paired(summed, summed)),
            "the bias on one rank": bias_on_the_first_rank,
        },
        F.linear,
        normal((4, 7), (6, 7), (6,)),
        [Shard(1), Shard(1), Replicate()],
        Replicate(),
    ),
    "sequence-parallel norm": Family(
        sequence_parallel_norm,
        {
            "no all-reduce of the weight": partial(sequence_parallel_norm, enter=torch.clone),
            "a mean in place of a sum": partial(sequence_parallel_norm, enter=paired(torch.clone, averaged)),
        },
        rms_norm,
        normal((7, 6), (6,)),
        [Shard(0), Replicate()],
        Shard(0),
    ),
    "synchronised batch norm": Family(
        synchronised_batch_norm,
        {
            "local means": partial(synchronised_batch_norm, mean=lambda x: x.mean(0)),
            "a mean of means": partial(synchronised_batch_norm, mean=lambda x: averaged(x.mean(0))),
        },
        batch_norm,
        normal((7, 4)),
        [Shard(0)],
        Shard(0),
    ),
    "vocabulary-parallel cross-entropy": Family(
        vocabulary_parallel_cross_entropy,
        {
            "a local softmax": partial(vocabulary_parallel_cross_entropy, bug="local"),
            "no mask on the target": partial(vocabulary_parallel_cross_entropy, bug="unmasked"),
            "an offset for even shards": partial(vocabulary_parallel_cross_entropy, bug="offset"),
        },
        cross_entropy,
        lambda dtype: [torch.randn(5, 11).to(dtype), torch.tensor([0, 10, 4, 6, 8])],
        [Shard(1), Replicate()],
        Replicate(),
    ),
    "all-to-all": Family(
        all_to_all,
        {
            "the blocks out of order": partial(all_to_all, back=lambda dy: exchange(dy, 1, 0).roll(dy.shape[1], 1)),
            "divided by the ranks": partial(all_to_all, back=lambda dy: exchange(dy, 1, 0) / dist.get_world_size()),
        },
        prefix_sums,
        normal((7, 5)),
        [Shard(0)],
        Shard(1),
    ),
    "all-reduce of a loss that each rank counts": Family(
        paired(summed, summed),
        {"no all-reduce backwards": leave, "the all-reduce of a copy": paired(summed, dropped)},
        lambda x: x * 1,
        normal((4, 6)),
        [Partial()],
        Partial("avg"),
    ),
}
