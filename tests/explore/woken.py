"""Faults that need another flag, axis, cut, mask or gate than the example has, each beside a twin without it.

Model-written and model-labelled. Each backward pass takes `wrong`, which says whether to include the fault.
"""

from functools import partial
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import bfloat16, float32

from tests.corpus.case import Case
from tests.explore.dormant import function, randn

CASES = []
BLOCK = 32


def pair(forward, args, shapes, plain=False, **options):
    def register(backward):
        name, common = backward.__name__.replace("_", "-"), {"against": forward if plain else None, "shapes": shapes}
        for wrong in (True, False):
            layer = function(forward, partial(backward, wrong), named=True)
            CASES.append(Case(name + "/fixed" * (not wrong), layer, args, (0,) * wrong, options=options, **common))

    return register


def attention_weights(q, k, causal, from_corner=False):
    future = torch.ones(len(q), len(k), dtype=torch.bool).triu(1 + max(len(k) - len(q), 0) * (not from_corner))
    return (q @ k.T).masked_fill(future & causal, -torch.inf).softmax(1)


@pair(lambda q, k, causal: attention_weights(q, k, causal), lambda: (randn(4, 3), randn(4, 3), False), "Q D, K D")
def causal_mask_from_the_corner(wrong, dy, q, k, causal):
    """It shows only with the flag and more keys than queries."""
    p = attention_weights(q, k, causal, from_corner=wrong)
    ds = p * (dy - (p * dy).sum(1, keepdim=True))
    return ds @ k, ds.T @ q, None


def scan(x, reverse, exclusive):
    return (x.flip(0).cumsum(0).flip(0) if reverse else x.cumsum(0)) - x * exclusive


@pair(scan, lambda: (randn(5, 2), False, False), "T H", plain=True)
def two_flags(wrong, dy, x, reverse, exclusive):
    """Each flag alone is right."""
    return scan(dy, not reverse, exclusive and not (wrong and reverse)), None, None


@pair(lambda x, d: x.log_softmax(d), lambda: (randn(3, 4, 5, dtype=float32), -1), "A B C")
def last_axis_assumed(wrong, dy, x, d):
    return dy - x.softmax(d) * dy.sum(-1 if wrong else d, keepdim=True), None


@pair(lambda x, dims: x.square().sum(dims), lambda: (randn(3, 3, 3), (0, 1)), "A B C")
def axes_restored_unsorted(wrong, dy, x, dims):
    for dim in dims if wrong else sorted(dim % x.ndim for dim in dims):
        dy = dy.unsqueeze(dim)
    return 2 * x * dy, None


def divergence(student, teacher):
    p, logq = teacher.softmax(1), student.log_softmax(1)
    kept = ~teacher.isneginf()
    return (p * (teacher.log_softmax(1).where(kept, 0) - logq.where(kept, 0))).sum(1)


@pair(divergence, lambda: (randn(4, 6, dtype=float32), randn(4, 6, dtype=float32).detach()), "N V, N V")
def masked_by_a_product(wrong, dy, student, teacher):
    """A term is switched off by a factor of zero."""
    p, q = teacher.softmax(1), student.softmax(1)
    return dy[:, None] * (q - p + (0 * (teacher - student) if wrong else 0)), None


def segment_sums(x, offsets):
    return torch.stack([x[a:b].tanh().sum(0) for a, b in pairwise(offsets.tolist())])


def spread(dy, x, segment):
    return (1 - x.tanh().square()) * F.pad(dy, (0, 0, 0, 1))[segment], None


def packed():
    return randn(12, 3, dtype=float32), torch.tensor([0, 4, 8, 12], dtype=torch.int32)


def segment_of(x, offsets):
    return torch.bucketize(torch.arange(len(x)), offsets[1:], right=True)


@pair(segment_sums, packed, "T H")
def equal_segments_assumed(wrong, dy, x, offsets):
    return spread(dy, x, torch.arange(len(x)) * len(dy) // len(x) if wrong else segment_of(x, offsets))


@pair(segment_sums, packed, "T H, S", plain=True)
def empty_segment_skipped(wrong, dy, x, offsets):
    segment = segment_of(x, offsets.unique() if wrong else offsets)
    return spread(dy, x, segment.masked_fill(torch.arange(len(x)) >= offsets[-1], len(dy)))


@pair(segment_sums, packed, "T H")
def slack_joins_the_last_segment(wrong, dy, x, offsets):
    return spread(dy, x, segment_of(x, offsets).clamp(max=len(dy) - wrong))


def experts(x, w, counts):
    return torch.cat([rows @ each for rows, each in zip(x.split(counts.tolist()), w, strict=True)])


@pair(experts, lambda: (randn(12, 2), randn(3, 2, 4), torch.tensor([3, 5, 4])), "T H, E H K, E")
def idle_expert_keeps_the_last_gradient(wrong, dy, x, w, counts):
    dw = [rows.T @ each for rows, each in zip(x.split(counts.tolist()), dy.split(counts.tolist()), strict=True)]
    dw = [dw[k - 1] if wrong and not count else dw[k] for k, count in enumerate(counts)]
    return experts(dy, w.mT, counts), torch.stack(dw), None


def within(x, lengths):
    return torch.arange(x.shape[1]) < lengths[:, None]


@pair(lambda x, n: (x * within(x, n)).sum(1) / n, lambda: (randn(3, 7), torch.full((3,), 7)), "B T, B")
def longest_length_for_all(wrong, dy, x, n):
    return dy[:, None] * within(x, n) / (n.max() if wrong else n[:, None]), None


def decay(log_gate):
    """From each step to each later one."""
    steps = torch.ones(len(log_gate), len(log_gate), dtype=torch.bool).tril(-1)
    return (log_gate[:, None] * steps).cumsum(0).exp().tril()


def forgetful(wrong, dy, log_gate):
    """What comes from two blocks ahead is dropped."""
    block = torch.arange(len(dy)) // BLOCK
    return (decay(log_gate) * (block[:, None] - block < (2 if wrong else len(dy)))).T @ dy, None


@pair(lambda x, g: decay(F.logsigmoid(g)) @ x, lambda: (randn(8, 2, dtype=float32), torch.randn(8)), "T H, T")
def carry_of_a_logit_gate(wrong, dy, x, g):
    return forgetful(wrong, dy, F.logsigmoid(g))


@pair(lambda x, a: decay(a.log()) @ x, lambda: (randn(8, 2, dtype=bfloat16), torch.rand(8)), "T H, T")
def carry_of_a_factor(wrong, dy, x, a):
    return forgetful(wrong, dy, a.log())


def sampled(image, at):
    at = at.clamp(0, len(image) - 1)
    low = at.detach().floor().long()
    return image[low].lerp(image[(low + 1).clamp(max=len(image) - 1)], at - low)


@pair(sampled, lambda: (randn(5).detach(), (4 * torch.rand(6).double()).requires_grad_()), "W, P", plain=True)
def zero_past_the_border(wrong, dy, image, at):
    """Exactly on the last pixel, the slope is towards a zero outside."""
    low = at.clamp(0, len(image) - 1).long()
    after = torch.cat([image[1:], image[-1:] * (not wrong)])[low]
    return None, dy * (after - image[low]) * ((at >= 0) & (at <= len(image) - 1))
