"""The helpers of generated NumPy code, at sizes and in layouts that reach their faster ways."""

import numpy as np
import pytest

from gradproof.symbolic.emit.runtime.numpy_axes import _contract, _dots, _gather, _rows, _running, _scatter
from gradproof.symbolic.emit.runtime.plans import _pairs


def scrambled(rng, shape):
    """Whole numbers, so that sums are exact, in a random order in memory."""
    order = rng.permutation(len(shape)) if rng.integers(2) else np.arange(len(shape))
    values = rng.integers(-3, 4, [shape[n] for n in order]).astype(float).transpose(np.argsort(order))
    return np.flip(values, -1) if shape and not rng.integers(4) else values


def test_a_contraction_is_an_einsum():
    rng = np.random.default_rng(0)
    for _ in range(300):
        length = dict(zip("abcde", rng.permutation([130, 17, 3, 2, rng.choice([0, 1, 1, 2])]), strict=True))
        terms = ["".join(rng.permutation(list(length))[: rng.integers(5)]) for _ in range(rng.choice([2, 2, 2, 3, 6]))]
        used = sorted(set("".join(terms)))
        result = "".join(rng.permutation(used)[: rng.integers(len(used) + 1)])
        path, operands = f"{','.join(terms)}->{result}", [scrambled(rng, [length[i] for i in each]) for each in terms]
        np.testing.assert_array_equal(_contract(path, *operands), np.einsum(path, *operands), path, strict=True)


def test_a_chain_of_matrices_starts_at_its_narrow_end():
    assert _pairs("ij,jk,k->i", (99, 99), (99, 99), (99,))[0] == (1, 2, "jk,k->j")


@pytest.mark.parametrize("result", ["", "a", "b", "ba"])
def test_dot_products_merge_their_last_axes(result):
    x, path = np.arange(2 * 3 * 12 * 11.0).reshape(2, 3, 12, 11), f"abcd,abcd->{result}"
    np.testing.assert_array_equal(_dots(path, x, x + 1), np.einsum(path, x, x + 1))


@pytest.mark.parametrize("axis", range(3))
def test_wide_arrays_are_stepped_through_in_order(axis):
    x = scrambled(np.random.default_rng(axis), (9, 20, 70))
    np.testing.assert_array_equal(_running(np.add, x, axis, False), x.cumsum(axis))
    np.testing.assert_array_equal(np.flip(_running(np.add, x, axis, True), axis), np.flip(x, axis).cumsum(axis))
    np.testing.assert_array_equal(_rows(x.copy(), axis), np.moveaxis(x, axis, 0))


@pytest.mark.parametrize("seed", range(8))
def test_a_scatter_is_the_adjoint_of_a_gather(seed):
    rng = np.random.default_rng(seed)
    table, values, places = scrambled(rng, (5, 7, 9)), scrambled(rng, (400, 7, 9)), rng.integers(-1, 7, 400)
    expected = table.copy()
    for place, value in zip(places, values, strict=True):
        expected[place % 5] += value * (0 <= place < 5)
    np.testing.assert_array_equal(_scatter(table, values, places), expected)
    assert (_gather(table, 0, places) * values).sum() == (table * (expected - table)).sum()
