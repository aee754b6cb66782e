import pytest
import torch
from torch import nn

import gradproof as gp
from gradproof.checking.probes import PROBES
from tests.checking.layers import BF16, F16, F32, F64, custom, randn
from tests.corpus import faults
from tests.corpus.verdicts import result_of

CASES = {case.name: case for case in faults.CASES}
CAUGHT_BY = {
    "input_layout": "elu/strided-input",
    "grad_output_layout": "row_error/expanded-grad-output",
    "partial_grads": "linear/bias-follows-weight-flag",
    "unused_outputs": "add_norm/early-return",
    "backward_twice": "logsumexp/scales-its-cache",
    "interleaved_calls": "relu/mask-shared-between-calls",
    "mutation": "rmsnorm/overwrites-grad-output",
}


def failed_probe(layer, *args, **options):
    result = result_of(layer, *args, **options)
    assert result.verdict == "fail", result
    return next(finding.probe for finding in result.findings.values() if finding.verdict == "fail")


@pytest.mark.parametrize("probe", CAUGHT_BY)
def test_a_fault_is_laid_to_its_probe_and_a_waiver_lifts_it(probe):
    case = CASES[CAUGHT_BY[probe]]
    torch.manual_seed(0)
    args = case.args()
    assert failed_probe(case.fn, *args) == failed_probe(case.fn, *args, probes=[probe]) == probe
    result = gp.check(case.fn, *args, waive={probe: "known"})
    assert f"waived: {probe}: known" in str(result)
    assert set(result.probes) == set(PROBES) - {probe}


@pytest.mark.parametrize(
    "backward",
    [lambda dy, x: dy.clamp(-100, 100), lambda dy, x: dy * (dy.abs() > 1e-6), lambda dy, x: dy * dy / dy],
    ids=["clips", "drops small values", "divides by zero"],
)
@pytest.mark.parametrize("dtype", [F64, F32, BF16], ids=str)
def test_a_backward_pass_must_be_linear_in_its_cotangent(backward, dtype):
    assert failed_probe(custom(torch.clone, backward), randn(8, dtype=dtype)) == "grad_output_scale"


def test_overflow_under_a_loss_scale_fails_only_where_the_gradient_would_fit():
    x = randn(128, 8, dtype=F16)
    centre = custom(lambda x: x - x.mean(0), lambda dy, x: (len(x) * dy - dy.sum(0)) / len(x))
    assert failed_probe(centre, x) == "grad_output_scale"
    gp.check(lambda x: 500 * x, x)


def test_a_refusal_is_not_checked_and_a_crash_is_a_failure():
    def strict(dy, x):
        assert dy.is_contiguous(), "needs a dense cotangent"
        return dy * x.cos()

    result = gp.check(custom(lambda x: x.view(-1).sin().view(x.shape), strict), randn(4, 6))
    assert set(result.not_checked) == {"input_layout", "grad_output_layout", "large_offsets"}
    careless = custom(torch.sin, lambda dy, x: dy.view(-1).view(x.shape) * x.cos())
    with pytest.raises(gp.GradientError, match="backward pass raises under the grad_output_layout probe"):
        gp.check(careless, randn(4, 6))


def test_refusing_one_arguments_layout_does_not_hide_anothers():
    def forward(x, w):
        assert w.is_contiguous()
        return x.sin() * w

    layer = custom(forward, lambda dy, x, w: (dy * w * faults.pairs.as_if_contiguous(x).cos(), dy * x.sin()))
    assert failed_probe(layer, randn(4, 6), randn(4, 6, seed=1)) == "input_layout"


def test_channels_last_is_tried():
    def backward(dy, x):
        return dy * x.cos() * (2 if x.is_contiguous(memory_format=torch.channels_last) else 1)

    with pytest.raises(gp.GradientError, match="channels-last"):
        gp.check(custom(torch.sin, backward), randn(2, 3, 4, 5))


def test_a_write_to_an_index_tensor_is_found():
    def forward(x, index):
        y = x[index]
        index.data.zero_()
        return y

    def layer(x, index):
        kept = index.clone()
        return custom(forward, lambda dy, x, _: (torch.zeros_like(x).index_add(0, kept, dy), None))(x, index)

    with pytest.raises(gp.GradientError, match="index is overwritten"):
        gp.check(layer, randn(4), torch.tensor([1, 3]))


class CachedLinear(nn.Module):
    """Keeps a copy of its weight for the backward pass until `key` of the weight changes."""

    def __init__(self, key):
        super().__init__()
        self.weight, self.key, self.cache = nn.Parameter(randn(3, 4)), key, {}

    def forward(self, x):
        if self.cache.get("key") != self.key(self.weight):
            self.cache.update(key=self.key(self.weight), copy=self.weight.detach().clone(), alive=self.weight.data)
        copy = self.cache["copy"]
        return custom(lambda x, w: x @ w.T, lambda dy, x, w: (dy @ copy, dy.T @ x))(x, self.weight)


@pytest.mark.parametrize("key", [torch.Tensor.data_ptr, id, lambda _: 0], ids=["address", "identity", "never"])
def test_a_cache_that_outlives_a_weight_update_fails(key):
    assert failed_probe(CachedLinear(key), randn(5, 4)) == "interleaved_calls"


def test_a_cache_that_follows_the_version_passes():
    gp.check(CachedLinear(lambda weight: weight._version), randn(5, 4))


def test_a_gradient_in_a_shared_workspace_fails():
    workspace = torch.empty(6, dtype=torch.float64)
    layer = custom(torch.sin, lambda dy, x: torch.mul(dy, x.cos(), out=workspace))
    assert failed_probe(layer, randn(6)) == "interleaved_calls"


def test_a_layer_that_works_in_place_on_some_layouts_only_is_probed():
    def layer(x):
        return (x.clone() if x.is_contiguous() else x).mul_(2).sin()

    assert "input_layout" in gp.check(layer, randn(3, 4)).probes
