import random
import subprocess
import sys
from functools import cached_property
from queue import SimpleQueue

import hypothesis
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import strategies as st
from torch import nn

import gradproof as gp
from tests.corpus.verdicts import result_of
from tests.explore.dormant import function, randn


def explored(layer, *args, **options):
    return result_of(layer, *args, checker="explore", **options)


class Recorder:
    """A correct layer that notes what it is given."""

    def __init__(self, layer):
        self.layer, self._queue = layer, SimpleQueue()  # A list would be saved and put back for every check.

    @cached_property
    def calls(self):
        return [self._queue.get() for _ in range(self._queue.qsize())]

    def __call__(self, *args):
        self._queue.put([x.detach().clone() for x in args])
        return self.layer(*args)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def test_without_shapes_only_the_values_vary():
    layer = Recorder(torch.sin)
    result = gp.explore(layer, randn(3, 4))
    assert {x.shape for (x,) in layer.calls} == {(3, 4)}
    assert any((x == 0).any() for (x,) in layer.calls) and any(x.abs().max() > 709 for (x,) in layer.calls)
    assert result.draws["passed"] > 40


def test_each_named_size_gets_the_edges_and_the_others_stay():
    layer = Recorder(torch.mul)
    gp.explore(layer, randn(3, 2, 4), randn(4), shapes="N 2 H, H", probes=[])
    wanted = {1, 2, 3, *(2**k + step for k in range(3, 11) for step in (-1, 0, 1)), 2049, 4097}
    for axis in (0, 2):
        assert wanted <= {x.shape[axis] for x, _ in layer.calls}
    assert all(x.shape[1] == 2 and x.numel() <= 2**19 for x, _ in layer.calls)


def test_shapes_take_multiples_and_leading_axes():
    layer = Recorder(F.glu)
    gp.explore(layer, randn(2, 3, 4), shapes="... 2*H", max_examples=20, probes=[])
    assert {x.shape[:2] for (x,) in layer.calls if x.ndim == 3} == {(2, 3)}
    assert {2, 6} <= {x.shape[-1] for (x,) in layer.calls}


def test_a_formula_gives_shapes_domains_and_kinks():
    layer = Recorder(lambda x, scale: (x - 1.25).abs() * scale.log())
    formula = "input x[N], scale\nassume scale > 2\noutput y[n] = abs(x[n] - 1.25) * log(scale)"
    assert gp.explore(layer, against=formula, probes=[], sizes={"N": range(1, 9)}).passed
    assert all(scale > 2 - 1e-6 for _, scale in layer.calls) and any((x == 1.25).any() for x, _ in layer.calls)


def test_a_formula_as_shapes_leaves_the_truth_to_finite_differences():
    result = gp.explore(lambda x, w: x * w, shapes=gp.derive("rmsnorm"), max_examples=12)
    assert result.truth == "finite differences"


def test_a_formula_finds_the_dtype_and_the_sizes_that_a_kernel_takes():
    def kernel(x):
        assert x.dtype == torch.bfloat16 and x.ndim == 2 and x.shape[1] % 16 == 0
        return x.softmax(-1)

    result = gp.explore(kernel, against="softmax", max_examples=50)
    assert result.dtype == "bfloat16" and result.draws["refused"]
    assert "... as 0 or 2 or 3 axes" in result.not_checked


def test_a_layer_for_matrices_is_not_failed_for_other_ranks_unless_it_is_silently_wrong():
    def backward(dy, x):
        return x.softmax(-1) * (dy - (x.softmax(-1) * dy).sum(min(1, x.ndim - 1), keepdim=True))

    assert gp.explore(lambda x: x.softmax(1), against="softmax", max_examples=30).passed
    result = explored(function(lambda x: x.softmax(-1), backward), against="softmax", sizes={"...": 3, "C": 4})
    assert "... is 2 axes" in str(result)


@pytest.mark.parametrize(
    "layer",
    [
        lambda x, w: F.rms_norm(x, w.shape, w, 1e-5),  # In half precision, this eps would pass for the formula's.
        lambda x, w: w * x / (x.square().mean() + 1e-6).sqrt(),  # It is right for a single row.
    ],
)
def test_wrong_values_are_not_excused_by_another_dtype_or_rank(layer):
    result = explored(layer, against="rmsnorm", sizes={"...": 3, "H": 4})
    assert (result.findings["forward"].verdict, result.dtype) == ("fail", "float64")


def test_a_module_fixes_the_sizes_of_its_parameters_and_is_left_as_it_was():
    module = nn.RMSNorm(6, eps=1e-6)
    result = gp.explore(module, against="rmsnorm", max_examples=20, dtypes=["float64", torch.float32])
    assert result.dtype == "float64, float32"
    assert torch.equal(module.weight, torch.ones(6)) and module.weight.grad is None


def test_a_parameter_that_starts_at_one_is_varied():
    class Scale(nn.Module):
        def __init__(self):
            super().__init__()
            self.gain = nn.Parameter(torch.ones(4, dtype=torch.float64))

        def forward(self, x):
            return function(torch.mul, lambda dy, x, gain: (dy, (dy * x).sum(0)))(x, self.gain)

    module = Scale()
    assert "when gain is not all 1" in str(explored(module, randn(3, 4), probes=[]))
    assert torch.equal(module.gain, torch.ones(4, dtype=torch.float64))


def test_a_factory_keeps_its_values_and_sizes():
    layer = Recorder(torch.log)
    sizes = {"N": range(2, 65), "D": [32, 64]}
    gp.explore(layer, inputs=lambda N, D: torch.rand(N, D, dtype=torch.float64) + 5, sizes=sizes, probes=[])
    assert all(x.min() > 4.9 for (x,) in layer.calls)
    assert {x.shape[1] for (x,) in layer.calls} == {32, 64}
    assert {2, 3, 31, 33, 64} <= {len(x) for (x,) in layer.calls} <= set(sizes["N"])


def test_integers_and_booleans_keep_to_their_rules():
    layer = Recorder(lambda x, index, order, keep: x[index].sum() + x[order] * keep[:, None])
    gp.explore(layer, randn(5, 2), torch.tensor([4, 0, 2]), torch.randperm(5), torch.ones(5, dtype=bool), probes=[])
    assert all(set(index.tolist()) <= {4, 0, 2} for _, index, _, _ in layer.calls)
    assert any(len(index.unique()) < 3 for _, index, _, _ in layer.calls)
    assert all(sorted(order.tolist()) == [0, 1, 2, 3, 4] and keep.any() for *_, order, keep in layer.calls)


def test_an_index_stays_inside_an_axis_that_shrinks():
    layer = Recorder(F.cross_entropy)
    gp.explore(layer, randn(6, 5), torch.tensor([0, 4, 2, 1, 3, 3]), shapes="N C, N", max_examples=30, probes=[])
    assert all(target.max() < x.shape[1] for x, target in layer.calls)
    assert any(x.shape[1] == 2 for x, _ in layer.calls)


def test_the_domain_of_a_layer_is_found():
    result = gp.explore(torch.acos, torch.rand(4, dtype=torch.float64), shapes="N", probes=[])
    assert result.draws["passed"] > 4 * result.draws["not finite"]


def test_a_scan_is_not_failed_where_a_gate_outside_its_range_overflows():
    def forward(log_gate):
        return log_gate.cumsum(0).exp()

    layer = function(forward, lambda dy, g: torch.ones(8, 8).triu() @ (dy * forward(g)))
    assert "in the range of a gate" in str(gp.explore(layer, -torch.rand(8), probes=[]))
    assert explored(layer, torch.randn(8), probes=[]).verdict == "fail"


def test_too_few_usable_draws_are_inconclusive():
    x = randn(4)

    def picky(y):
        if not torch.allclose(y, x, atol=1e-3):
            raise ValueError("only the example")
        return y.sin()

    with pytest.raises(gp.Inconclusive, match=r"(?s)too few draws.*only the example"):
        gp.explore(picky, x, probes=[])


def test_a_straight_through_layer_is_not_cleared_by_draws_outside_its_window():
    layer = function(torch.sign, lambda dy, x: dy * (x.abs() < 1))
    assert explored(layer, randn(4, 4), shapes="N H").cause == "straight-through"


def test_a_run_that_is_cut_short_says_so():
    assert "max_examples= cut the run short" in str(gp.explore(torch.sin, randn(3), max_examples=9))
    assert "seconds= cut the run short" in str(explored(torch.sin, randn(3), shapes="N", seconds=1e-9))


def test_a_size_that_the_cost_is_quadratic_in_stops_early_and_says_so():
    result = gp.explore(lambda x: (x[:, None] * x).sum(1), randn(4), shapes="N", probes=[], max_examples=16)
    assert "N from 2047" in result.not_checked


def test_the_same_seed_gives_the_same_run_and_no_generator_moves():
    x, runs = randn(3), []
    before = torch.get_rng_state(), np.random.get_state()[1].copy(), random.getstate()
    for seed in (1, 1, 2):
        runs.append(layer := Recorder(torch.sin))
        gp.explore(layer, x, seed=seed, probes=[])
    first, again, other = ([x.tolist() for (x,) in run.calls] for run in runs)
    assert first == again != other
    assert torch.equal(before[0], torch.get_rng_state()) and (before[1] == np.random.get_state()[1]).all()
    assert before[2] == random.getstate()


@hypothesis.settings(max_examples=2, database=None, deadline=None, phases=["generate"])
@hypothesis.given(st.booleans())
def test_it_runs_inside_a_hypothesis_test(_):
    assert gp.explore(torch.sin, torch.ones(2, dtype=torch.float64), probes=[]).draws["passed"] > 40


def test_it_writes_nothing_and_ignores_the_profile(tmp_path):
    script = """
import hypothesis, torch, gradproof as gp
run = lambda: gp.explore(torch.sin, torch.ones(2, dtype=torch.float64), probes=[])
first = run()
hypothesis.settings.register_profile("mine", max_examples=1, phases=[], verbosity="debug")
hypothesis.settings.load_profile("mine")
assert run().draws == first.draws and hypothesis.settings().max_examples == 1
"""
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr, list(tmp_path.iterdir())) == (0, "", "", [])


def test_it_says_when_the_compiler_gave_up():
    layer = torch.compile(lambda x: x.sin() * 2, backend="eager", dynamic=False)
    with torch._dynamo.config.patch(recompile_limit=2):
        result = gp.explore(layer, randn(3), shapes="N", max_examples=10, probes=[])
    assert "torch.compile fell back to eager" in str(result)


def test_progress_is_shown_on_a_terminal_only(capsys, monkeypatch):
    gp.explore(torch.sin, randn(3), max_examples=4)
    assert capsys.readouterr().err == ""
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    gp.explore(torch.sin, randn(3), max_examples=4)
    assert "exploring sin: draw" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shapes": "N"}, r"gives x the axes \[N\], but it has shape \[3, 4\]"),
        ({"shapes": "N N"}, "N is 3"),
        ({"shapes": "N H, H"}, "describes 2 tensors"),
        ({"shapes": "N H+1"}, "an axis is a name"),
        ({"shapes": 3}, "shapes must be text"),
        ({"shapes": "N H", "sizes": {"K": 2}}, "the sizes that can vary are: N, H"),
        ({"shapes": "N H", "sizes": {"N": []}}, "must be a size"),
        ({"shapes": "N H", "sizes": {"N": 10**9}}, "the limit is"),
        ({"shapes": "N H", "sizes": {"N": 10**5, "H": 10**5}}, "over the limit"),
        ({"inputs": lambda: None}, "neither example arguments nor shapes"),
        ({"dtypes": [torch.int32]}, "floating dtypes"),
        ({"dtypes": []}, "nothing would be checked"),
        ({"devices": ["abacus"]}, "cannot be used"),
        ({"max_examples": 0}, "positive integer"),
        ({"replay": "[1]"}, "the text that a failure printed"),
        ({"replay": '{"sizes":{"Q":2}}'}, "of another call"),
        ({"against": torch.sum}, "shapes"),
    ],
)
def test_bad_usage_is_named(options, message):
    with pytest.raises(gp.UsageError, match=message):
        gp.explore(torch.sin, randn(3, 4), **options)


def test_a_factory_that_raises_or_does_not_fit_is_bad_usage():
    with pytest.raises(gp.UsageError, match="inputs raised ZeroDivisionError"):
        gp.explore(torch.sin, inputs=lambda N: 1 / 0)
    with pytest.raises(gp.UsageError, match="inputs takes"):
        gp.explore(torch.sin, inputs=lambda N: torch.ones(N), sizes={"D": 3})
    with pytest.raises(gp.UsageError, match="needs example arguments"):
        gp.explore(torch.sin)
