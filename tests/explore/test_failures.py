import pytest
import torch

import gradproof as gp
from tests.explore.dormant import CASES, function, randn


def doubled_when(test):
    """A sine whose gradient is doubled at the shapes that pass the test."""
    return function(torch.sin, lambda dy, x: dy * x.cos() * (1 + test(*x.shape)))


def failure(*args, **options):
    with pytest.raises(gp.GradientError) as caught:
        gp.explore(*args, **options)
    return caught.value.result


@pytest.mark.parametrize(
    ("test", "condition", "sizes"),
    [
        (lambda n, h: n % 8 != 0, "N is not a multiple of 8", (1, 1)),
        (lambda n, h: h > 100, "H is above 100", (1, 101)),
        (lambda n, h: n == 1, "N is 1", (1, 1)),
        (lambda n, h: h % 2 == 1 and n > 20, "N is above 20 and H is odd", (21, 1)),
        (lambda n, h: n < h, "N is below H", (1, 2)),
        (lambda n, h: n * h > 600, "N*H is above 600", None),
    ],
)
def test_a_failure_is_shrunk_and_its_condition_told(test, condition, sizes):
    result = failure(doubled_when(test), torch.ones(8, 4, dtype=torch.float64), shapes="N H", probes=[])
    assert f"fails only when {condition}" in result.notes
    assert sizes in (None, tuple(result.sizes.values()))


@pytest.mark.parametrize(
    ("test", "shapes", "lines"),
    [
        (lambda n, h: n % 4 == 3, "N _", ["fails only when N is one less than a multiple of 4"]),
        (lambda n, h: n in (1, 11), "N _", []),
        (lambda n, h: n == 1 or h == 2, "N H", []),
    ],
)
def test_a_condition_is_printed_only_if_its_predictions_hold(test, shapes, lines):
    result = failure(doubled_when(test), torch.ones(8, 4, dtype=torch.float64), shapes=shapes, probes=[])
    assert [note for note in result.notes if note.startswith("fails")] == lines


def test_a_failure_at_all_sizes_has_no_condition():
    result = failure(doubled_when(lambda n, h: True), randn(3, 4), shapes="N H")
    assert not any(note.startswith("fails") for note in result.notes)


def pasted(result):
    (call,) = (note.removeprefix("reproduce: ") for note in result.notes if note.startswith("reproduce: "))
    return call


@pytest.mark.parametrize(("limit", "function_name"), [(4, "gp.check("), (70, "gp.explore(")])
def test_the_printed_call_reproduces_the_failure(limit, function_name):
    layer, x = doubled_when(lambda n, h: h > limit), randn(3, 4, dtype=torch.float32)
    with pytest.raises(gp.GradientError) as first:
        gp.explore(layer, x, shapes="N H", dtypes=["float64"], seed=3)
    call = pasted(first.value.result)
    assert call.startswith(function_name)
    with pytest.raises(gp.GradientError) as again:
        eval(call)
    assert again.value.result.findings == first.value.result.findings


def test_a_draw_of_a_factory_is_replayed():
    layer = doubled_when(lambda n: n > 40)
    with pytest.raises(gp.GradientError) as first:
        gp.explore(layer, inputs=lambda N: (torch.randn(N, dtype=torch.float64),), sizes={"N": range(2, 65)})
    with pytest.raises(gp.GradientError) as again:
        eval(pasted(first.value.result))
    assert again.value.result.findings == first.value.result.findings


QUICK = ("tied-maxima", "unshifted-softmax", "axis-guessed", "full-last-block", "permutation", "empty-row", "positive")


@pytest.mark.parametrize("case", [case for case in CASES if case.name.startswith(QUICK)], ids=lambda case: case.name)
def test_dormant_faults_are_found_and_their_twins_pass(case):
    torch.manual_seed(0)
    args, options = case.args(), {"against": case.against, "probes": []}
    assert gp.check(case.fn, *args, **options).passed
    if case.wrong:
        failure(case.fn, *args, shapes=case.shapes, **options)
    else:
        assert gp.explore(case.fn, *args, shapes=case.shapes, **options).passed


@pytest.mark.parametrize("ignored", [1, -100])
def test_labels_take_the_value_that_is_to_be_ignored(ignored):
    def loss(logits, target, ignore_index):
        trained = torch.nn.functional.cross_entropy(logits, target.clamp(min=0), reduction="none")
        return trained - (trained * (target == ignore_index)).detach()

    with pytest.raises(gp.GradientError):
        gp.explore(
            loss,
            randn(4, 5),
            torch.tensor([2, 4, 3, 2]),
            ignored,
            against=lambda z, t, k: torch.nn.functional.cross_entropy(z, t, ignore_index=k, reduction="none"),
            probes=[],
        )
