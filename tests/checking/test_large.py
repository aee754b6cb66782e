"""Large tensors, whose temporaries are in reused memory and whose entries are first judged by a sample."""

import pytest
import torch

from gradproof.checking.layers.pytorch.tape.operators import run_in_room
from gradproof.checking.numerics.tensors import room
from tests.checking.layers import BF16, F32, randn, verdict
from tests.corpus.forms import spoiled

aten = torch.ops.aten
X = randn(512, 512)


def test_memory_is_reused_only_once_no_view_of_it_is_left():
    other, row = room(X), room(X)[0]
    address = row.data_ptr()
    assert room(X).data_ptr() not in (address, other.data_ptr())
    del row
    assert room(X).data_ptr() == address


@pytest.mark.parametrize("operator", [aten.mul.Tensor, aten.atan2.default, aten.logical_and.default])
@pytest.mark.parametrize("other", [X.float(), X.T, X[0], X[0, 0], X[0, :2].view(2, 1, 1)], ids=range(5))
def test_an_operator_gives_the_same_in_reused_memory(operator, other):
    got, expected = run_in_room(operator, (other, X), {}), operator(other, X)
    assert (got.dtype, got.stride()) == (expected.dtype, expected.stride())
    assert torch.equal(got, expected)


@pytest.mark.parametrize("dtype", [F32, BF16])
def test_one_wrong_entry_fails_among_many_that_need_more_allowance(dtype):
    def layer(x):
        return (8 * x).log_softmax(-1)

    x = X.to(dtype)
    entry = (3, int(x[3].argmin()))
    assert [verdict(each, x, probes=[]) for each in (layer, spoiled(layer, entry, 2))] == ["pass", "fail"]
