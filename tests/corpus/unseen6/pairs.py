"""This set's registry."""

from functools import partial

import torch

from tests.corpus.unseen3.pairs import Registry
from tests.corpus.unseen5 import pairs

REGISTRY = Registry()
CASES, pair = REGISTRY.cases, REGISTRY.pair
fused = partial(pairs.fused, pair=pair)


def require(condition, message):
    if not condition:
        raise ValueError(message)


def leaf(values, dtype=torch.float32):
    return torch.tensor(values, dtype=dtype, requires_grad=True)
