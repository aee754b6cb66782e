"""Collectives with their backward passes, for shards that may be uneven or empty."""

import torch
import torch.distributed as dist


def summed(x, op=dist.ReduceOp.SUM):
    x = x.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(x, op)
    return x


def lengths(length):
    """What each rank has of a sharded axis."""
    found = torch.zeros(dist.get_world_size(), dtype=torch.long)
    found[dist.get_rank()] = length
    return summed(found).tolist()


def chunks(length):
    """How `torch.chunk` would cut an axis."""
    step = -(-length // dist.get_world_size())
    return [max(0, min(step, length - rank * step)) for rank in range(dist.get_world_size())]


def paired(forward, backward):
    """A differentiable function of one tensor."""

    class Paired(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return forward(x)

        @staticmethod
        def backward(ctx, dy):
            return backward(dy)

    return Paired.apply


# Where a replicated tensor enters work that differs by rank, and where the summands of one leave it.
enter = paired(torch.clone, summed)
leave = paired(summed, lambda dy: dy)


def exchange(x, gather, scatter):
    """From a matrix that is sharded along the axis `gather` to one that is sharded along `scatter`."""
    ours, theirs = chunks(x.shape[scatter]), lengths(x.shape[gather])
    width = ours[dist.get_rank()]
    sent = x.movedim(scatter, 0).contiguous()
    received, sizes = sent.new_empty(sum(theirs) * width), [length * width for length in theirs]
    dist.all_to_all_single(received, sent.view(-1), sizes, [length * x.shape[gather] for length in ours])
    blocks = [block.view(width, length) for block, length in zip(received.split(sizes), theirs, strict=True)]
    return torch.cat(blocks, 1).movedim(0, scatter)
