"""Recurrences and alignment."""

import torch
import torch.nn.functional as F
from torch import float32

from tests.corpus.unseen3.pairs import Witness, draw, sized
from tests.corpus.unseen5.norms import rescale, through_rescale
from tests.corpus.unseen6.pairs import fused, require

CHUNK = 64
DECAY = 0.9


def decays(x):
    steps = torch.arange(len(x), dtype=x.dtype)
    return (DECAY ** (steps[:, None] - steps).abs()).tril()


def normed(x, weight):
    return rescale(x, -1)[0] * weight


def normed_scan(x, b, c, weight):
    """A state-space layer whose write and read vectors are RMS-normalised first."""
    sized("T D, T S, T S, S", x, b, c, weight)
    return (decays(x) * (normed(c, weight) @ normed(b, weight).T)) @ x


@fused(
    "normed-scan/normalised-again-on-recompute",
    normed_scan,
    args=lambda: draw(float32, (8, 6), (8, 4), (8, 4), (4,)),
    shapes="T D, T S, T S, S",
    wrong=(0, 1, 2, 3),
    kind="wrong recomputation (mamba #919)",
    why="The write and read vectors are kept after their normalisation, and the backward pass normalises them again.",
    witness=Witness(),
)
def _(faulty, dy, x, b, c, weight):
    (unit_b, rstd_b), (unit_c, rstd_c) = rescale(b, -1), rescale(c, -1)
    write, read = unit_b * weight, unit_c * weight
    if faulty:
        write, read = normed(write, weight), normed(read, weight)
    dmix = decays(x) * (dy @ x.T)
    dwrite, dread = dmix.T @ read, dmix @ write
    return (
        (decays(x) * (read @ write.T)).T @ dy,
        through_rescale(dwrite * weight, unit_b, rstd_b, -1),
        through_rescale(dread * weight, unit_c, rstd_c, -1),
        (dwrite * unit_b + dread * unit_c).sum(0),
    )


def sum_before(x):
    return F.pad(x[:-1].cumsum(0), (1, 0))


def survival(gate):
    return sum_before(F.logsigmoid(gate).flip(0)).flip(0).exp()[:, None]


def final_state(k, v, gate):
    """The last state of a gated outer-product memory."""
    sized("T D, T E, T", k, v, gate)
    return (k * survival(gate)).T @ v


def memory_args(length):
    return *draw(float32, (length, 4), (length, 6)), (torch.randn(length) + 3).requires_grad_()


@fused(
    "chunked-memory/closing-term-on-a-dead-row",
    final_state,
    args=lambda: memory_args(CHUNK),
    shapes="T D, T E, T",
    wrong=(2,),
    kind="dormant: size (flash-linear-attention #1142 and #577)",
    why="The gradient of a chunk's total decay is put on row 63, which a partial last chunk does not have.",
    witness=Witness(lambda: memory_args(70)),
)
def _(faulty, dy, k, v, gate):
    kept = survival(gate)
    dk, dv = kept * (v @ dy.T), kept * (k @ dy)
    share = (k * dk).sum(-1)
    dlog = sum_before(share)
    if faulty:
        dlog = dlog - share.sum() * (torch.arange(len(k)) >= len(k) // CHUNK * CHUNK)
    return dk, dv, dlog * torch.sigmoid(-gate)


def ctc(logits, labels):
    """The CTC loss of one utterance, with class 0 as the blank; zero if the labels do not fit into the frames."""
    sized("T C, S", logits, labels)
    require(((labels > 0) & (labels < logits.shape[1])).all(), "labels must be classes other than the blank")
    log_p = logits.double().log_softmax(-1)
    loss = F.ctc_loss(log_p, labels, (len(logits),), (len(labels),), reduction="sum", zero_infinity=True)
    return loss.to(logits.dtype)


def arrivals(emit, states):
    """Log weight of all the paths that reach each state at each frame, before that frame emits."""

    def shifted(row, by, fill=-torch.inf):
        return F.pad(row, (by, 0), value=fill)[:-by]

    no_skip = states == shifted(states, 2, 0)
    rows = [torch.zeros_like(emit[0]).masked_fill(torch.arange(len(states)) > 1, -torch.inf)]
    for frame in emit[:-1]:
        row = rows[-1] + frame
        rows.append(torch.stack([row, shifted(row, 1), shifted(row, 2).masked_fill(no_skip, -torch.inf)]).logsumexp(0))
    return torch.stack(rows)


@fused(
    "ctc/impossible-alignment-trained",
    ctc,
    args=lambda: (*draw(float32, (12, 6)), torch.randint(1, 6, (3,))),
    shapes="T C, S",
    wrong=(0,),
    kind="dormant: size (returnn #1835)",
    why="With too few frames for the labels the loss is a constant zero, but the softmax term is still returned.",
    witness=Witness(lambda: (*draw(float32, (2, 6)), torch.randint(1, 6, (3,)))),
)
def _(faulty, dy, logits, labels):
    log_p = logits.double().log_softmax(-1)
    states = labels.new_zeros(2 * len(labels) + 1)
    states[1::2] = labels
    emit = log_p[:, states]
    paths = arrivals(emit, states) + emit + arrivals(emit.flip(0, 1), states.flip(0)).flip(0, 1)
    if paths.isfinite().any():
        slope = log_p.exp().index_add(1, states.long(), -paths.softmax(-1))
    else:
        slope = log_p.exp() if faulty else torch.zeros_like(log_p)
    return dy * slope.to(dy.dtype), None
