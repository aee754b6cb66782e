"""Flags, axes, offsets, lengths, masks and gates: what is varied, what is found, and what is no failure."""

from functools import partial
from itertools import pairwise
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

import gradproof as gp
from gradproof.checking.explore import api, caller, cost, plan, values
from tests.corpus import reported
from tests.corpus.verdicts import result_of
from tests.explore import woken
from tests.explore.dormant import function, randn
from tests.explore.test_failures import failure, pasted

RARE = {*values.GATES, *values.MASKS, "borders", "constant", "empty", "slack", "short"}


@pytest.fixture(autouse=True)
def short_plan(monkeypatch):
    """Of the sweep, the start and the draws that this file is about. The benchmark runs all of it."""
    whole = plan.Plan.__init__

    def shortened(self, *args):
        whole(self, *args)
        rest = [step for step in self.sweep[8:] if step[0].changes or RARE & {*step[0].kinds.values()}]
        self.sweep = self.sweep[:8] + rest

    torch.manual_seed(0)
    monkeypatch.setattr(plan.Plan, "__init__", shortened)
    monkeypatch.setattr(plan.Plan, "random", lambda *_: [])
    monkeypatch.setattr(plan, "LONG_SIZES", (67,))
    monkeypatch.setattr(plan, "FIRST_SIZES", (1, 2))
    monkeypatch.setattr(cost, "GAUGES", (16,))


CASES = [*(case for case in woken.CASES if case.wrong or "slack" in case.name or "axes" in case.name), *reported.CASES]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_the_fault_is_found_and_its_twin_passes(case, monkeypatch):
    monkeypatch.setattr(api, "describe", lambda search, _: (search.failure.result, None))  # Shrinking takes longer.
    options = {"shapes": case.shapes, "against": case.against, "probes": [] if case in woken.CASES else None}
    result = result_of(case.fn, *case.args(), checker="explore", **options)
    assert result.verdict == ("fail" if case.wrong else "pass")


def doubled_by(flag_or_axis):
    """A sine whose gradient is doubled at one value of its second argument."""
    return function(
        lambda x, option: x.sin(), lambda dy, x, option: (dy * x.cos() * (1 + (option is flag_or_axis)), None)
    )


@pytest.mark.parametrize(("given", "faulty", "name"), [(False, True, "fused"), (1, -2, "dim")])
@pytest.mark.parametrize("length", [2, 20])
def test_a_failure_names_the_argument_and_is_reproduced(given, faulty, name, length):
    def layer(x, other, **keywords):
        return doubled_by(faulty)(x, keywords[name])

    x, options = randn(2, length), {name: given}
    with pytest.raises(gp.GradientError) as first:
        gp.explore(layer, x, True, kwargs=options, probes=[])
    assert f"fails when {name} is {faulty}" in first.value.result.notes
    with pytest.raises(gp.GradientError) as again:
        eval(pasted(first.value.result))
    assert again.value.result.findings == first.value.result.findings


def test_a_default_varies_only_if_the_reference_declares_it_and_no_partial_fixes_it():
    def layer(x, fused=False):
        return doubled_by(True)(x, fused)

    def plain(x, fused=False):
        return x.sin()

    assert "fails when fused is True" in failure(layer, randn(3), against=plain, probes=[]).notes
    assert gp.explore(layer, randn(3), probes=[]).passed
    assert gp.explore(partial(layer, fused=False), randn(3), against=plain, probes=[]).passed


def halved(x, half):
    return x / (1 + half)


def only_last(x, dim):
    if dim != -1:
        raise ValueError("dim must be -1")
    return x.softmax(dim)


def asserting(dy, x, causal):
    assert not causal, "causal is to come"
    return dy * x.cos(), None


@pytest.mark.parametrize(
    ("layer", "option", "against", "said"),
    [
        (halved, False, lambda x: x * 1, "half other than False: the reference does not take it"),
        (halved, False, lambda x, half: x * 1, "the reference, which ignores half"),
        (lambda x, dim: x.softmax(dim), 1, lambda x, dim: x.softmax(1), "dim other than 1: the reference ignores it"),
        (only_last, -1, None, "dim=1 or 0 or -2: the layer or the reference refuses it"),
        (function(lambda x, causal: x.sin(), asserting), False, None, "causal is to come"),
        (lambda x, stop_grad: x * (x.detach() if stop_grad else x), False, None, "may ask for another gradient"),
    ],
)
def test_an_argument_that_the_truth_or_the_layer_does_not_take_is_no_failure(layer, option, against, said):
    assert said in str(gp.explore(layer, randn(2, 3), option, against=against, probes=[]))


def test_a_number_that_is_no_axis_is_not_made_negative():
    seen = set()

    def layer(x, *numbers):
        seen.add(numbers)
        return x.pow(numbers[0]).cumsum(numbers[1])

    gp.explore(layer, randn(2, 3, 2), 2, 0, probes=[], max_examples=30)
    assert {axis for _, axis in seen} == set(range(-3, 3)) and min(seen)[0] > 0


@pytest.mark.parametrize(
    "layer",
    [
        function(
            lambda x, t: x.relu().square() * t, lambda dy, x, t: (2 * dy * x * (x > 0) * t, (dy * x.relu() ** 2).sum())
        ),
        lambda logits, t: (logits * (2 + t.sin())).softmax(1),
    ],
    ids=["no logits", "a temperature"],
)
def test_nan_at_minus_infinity_is_no_failure_where_nothing_promises_better(layer):
    assert gp.explore(layer, randn(3, 4), randn(), probes=[]).passed


@pytest.mark.parametrize(
    ("name", "numbers", "edges"),
    [
        ("arg", [0, 3, 8], lambda t, n: t),
        ("arg", [3, 8], lambda t, n: [0, *t]),
        ("arg", [5, 3], lambda t, n: [0, t[0], sum(t)]),
        ("offsets", [0, 4], lambda t, n: [*t, n]),
    ],
    ids=["offsets", "ends", "counts", "starts"],
)
def test_segments_keep_their_form_and_the_stated_longest_stays_true(name, numbers, edges):
    seen = []

    def layer(x, max_seqlen, **given):
        cuts = edges(given[name].tolist(), len(x))
        seen.append(([b - a for a, b in pairwise(cuts)], len(x), max_seqlen))
        return x.sin()

    gp.explore(layer, randn(8, 3), 5, kwargs={name: torch.tensor(numbers)}, shapes="T 3", probes=[])
    assert all(min(lengths) >= 0 and sum(lengths) <= total and max(lengths) <= most for lengths, total, most in seen)
    assert any(0 in lengths for lengths, _, _ in seen) and any(sum(lengths) > 64 for lengths, _, _ in seen)


def test_offsets_that_each_row_shares_stay_within_a_row():
    batches = set()

    def layer(x, offsets):
        batches.add((len(x), offsets[-1].item() <= x.shape[1]))
        return torch.cat([x[:, a:b].cumsum(1) for a, b in pairwise(offsets.tolist())], 1)

    gp.explore(layer, randn(1, 8), torch.tensor([0, 3, 8]), shapes="B T", probes=[])
    assert all(is_within for _, is_within in batches) and max(batches)[0] > 1


def test_a_layer_that_needs_the_offsets_to_cover_the_data_is_not_failed_for_slack():
    def forward(x, offsets):
        return torch.cat([x[a:b].sin() for a, b in pairwise(offsets.tolist())])

    layer = function(forward, lambda dy, x, offsets: (dy * x.cos(), None), named=True)
    assert "may ask that the offsets cover" in str(gp.explore(layer, randn(8), torch.tensor([0, 3, 8]), probes=[]))


def test_a_matrix_stays_symmetric_only_if_one_triangle_is_read():
    matrix = torch.eye(2, dtype=torch.float64) + 0.5
    draws = gp.explore(torch.linalg.cholesky, matrix, probes=[], max_examples=8).draws
    assert draws == {"passed": 7, "weak evidence": 1}  # The draw with zeros is diagonal.
    failure(function(torch.sin, lambda dy, x: dy * x.T.cos()), matrix, probes=[])


def test_tensors_in_an_object_are_converted_and_what_cannot_be_is_listed():
    scale = randn(3, dtype=torch.float32)

    def layer(batch):
        return batch.x * scale

    result = gp.explore(layer, SimpleNamespace(x=torch.ones(3)), dtypes=["float64"], probes=[])
    assert result.dtype == "float64" and "cannot convert it" in result.not_checked["the gradient of scale"]


def test_a_replay_with_an_argument_that_does_not_vary_is_refused():
    with pytest.raises(gp.UsageError, match="of another call"):
        gp.explore(F.softmax, randn(3), 0, replay='{"kinds":{"input":"ordinary"},"switches":{"dim":7}}')


def test_an_error_in_the_check_itself_leaves_no_verdict(monkeypatch):
    judge = caller.judge
    monkeypatch.setattr(caller, "judge", lambda call, options: judge(call, options) if call.given[0].all() else 1 / 0)
    with pytest.raises(gp.Inconclusive, match="the check itself raised"):
        gp.explore(torch.sin, randn(3), probes=[])


def test_a_flag_that_needs_the_examples_values_is_tried_there():
    def layer(x, variance, training):
        if training:
            return x.sin()
        assert (variance > 0).all(), "the variance must be positive"
        return x.sin() + (x * variance.sqrt()).detach()

    with pytest.raises(gp.GradientError, match="training is False"):
        gp.explore(layer, torch.randn(12, requires_grad=True), torch.ones(12), True, shapes="N, N")
