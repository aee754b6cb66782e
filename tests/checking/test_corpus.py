import pytest
import torch

from tests.corpus import faults, hard, planted, slipped
from tests.corpus.forms import FORMS, KERNEL, ONE_DTYPE, OPERATORS
from tests.corpus.verdicts import result_of


def by_name(cases):
    return pytest.mark.parametrize("case", cases, ids=lambda case: case.name)


def run(case, seed):
    torch.manual_seed(seed)
    return result_of(case.fn, *case.args(), against=case.against, order=case.order, seed=seed, **case.options)


@by_name([*hard.CASES, *(case for case in faults.CASES if not case.wrong)])
def test_a_correct_layer_passes(case):
    for seed in range(3):
        result = run(case, seed)
        assert result.passed, result


@by_name([case for case in faults.CASES if case.wrong and case.name not in faults.DORMANT])
def test_a_fault_fails_and_only_its_arguments_are_blamed(case):
    result = run(case, 0)
    assert result.verdict == "fail"
    assert len(str(result).splitlines()) <= 15
    names = list(result.shapes)
    blamed = {key.split(" ")[0] for key, finding in result.findings.items() if finding.verdict == "fail"}
    assert blamed & set(names) <= {names[position] for position in case.wrong}


@by_name([case for case in faults.CASES if case.name in faults.DORMANT])
def test_a_dormant_fault_gives_its_twins_gradient_at_the_example(case):
    twin = next(other for other in faults.CASES if other.name == f"{case.name}/fixed")
    torch.manual_seed(0)
    args = case.args()
    cotangent = torch.randn_like(case.fn(*args))
    variables = [x for x in args if x.requires_grad]
    ours, theirs = (torch.autograd.grad(layer(*args), variables, cotangent) for layer in (case.fn, twin.fn))
    tolerance = {"atol": 0.05, "rtol": 0.05} if cotangent.dtype == torch.bfloat16 else {}
    torch.testing.assert_close(ours, theirs, **tolerance)


@by_name(slipped.CASES)
def test_small_parts_of_a_gradient_are_judged(case):
    expected = "inconclusive" if case.name == "constant/small-slope" else "fail" if case.wrong else "pass"
    assert [run(case, seed).verdict for seed in range(2)] == [expected] * 2


@pytest.mark.parametrize(
    ("size", "form", "dtype"),
    [
        *((8, form, torch.bfloat16) for form in FORMS),
        (8, ONE_DTYPE, torch.float32),
        (128, OPERATORS, torch.bfloat16),
        (48, KERNEL, torch.float16),
    ],
    ids=str,
)
def test_planted_rows_and_columns_never_pass(size, form, dtype, monkeypatch):
    monkeypatch.setattr("gradproof.checking.diagnose.api.MAX_DIAGNOSED", 0)
    for case in planted.cases(planted.LAYERS, size, form, dtype):
        allowed = {"fail" if case.wrong else "pass"}
        if form == ONE_DTYPE:
            allowed |= {"inconclusive", "pass"} if case.kind == planted.ENTRY else {"inconclusive"}
        assert run(case, 0).verdict in allowed, case.name
