"""The corpus formulas against PyTorch written by hand."""

import math
import tomllib
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import gradproof as gp
from checks.layers import LAYERS
from tests.symbolic.oracle import assert_agrees, example

CORPUS = tomllib.loads((Path(__file__).parents[1] / "corpus" / "formulas.toml").read_text(encoding="utf-8"))


def causal_attention(q, k, v):
    hidden = torch.ones(len(q), len(q)).triu(1).bool()
    return (q @ k.T / math.sqrt(q.shape[1])).masked_fill(hidden, -math.inf).softmax(1) @ v


BY_HAND = LAYERS | {
    "binary_deterministic": LAYERS["binary_sign"],
    "binaryconnect_linear": LAYERS["binary_linear"],
    "softmax_cross_entropy": F.cross_entropy,
    "causal_attention": causal_attention,
    "add_rmsnorm": lambda *arguments: LAYERS["add_rmsnorm"](*arguments)[::-1],
}


@pytest.mark.parametrize("name", CORPUS)
def test_agrees_with_autograd_to_1e_10(name):
    derivation = gp.derive(CORPUS[name]["text"])
    assert_agrees(derivation, BY_HAND[name], example(derivation))
