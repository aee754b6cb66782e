"""Layers whose hand-written backward pass is wrong, each beside a twin with the fault removed.

Model-written and model-labelled.
"""

from tests.corpus.faults import activations, attention, higher, linear, losses, normalisation, surrogates  # noqa: F401
from tests.corpus.faults.pairs import CASES

DORMANT = frozenset(
    {
        "attention/scale-from-wrong-axis",
        "batchnorm/gamma-forgotten",
        "bias_add/half-precision-sum",
        "biased_gate/bias-not-summed",
        "binarize/window-on-output",
        "causal_conv/shift-clamped",
        "embedding/repeats-overwritten",
        "feature_scale/batch-of-one-squeezed",
        "layernorm_kernel/tail-rows-dropped",
        "linear/slabs-overwritten",
        "masked_mean/mask-not-applied",
        "row_product/divides-by-input",
        "softmax/one-block-per-row",
        "softplus/exp-overflows",
    }
)
"""The faults that need other sizes or values than the example's: there, they give what their twins give."""

__all__ = ["CASES", "DORMANT"]
