"""What an error says a missing function is written as has that function's value."""

import re

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import gradproof as gp
from gradproof.symbolic.parse.hints import RECIPES

x, z = torch.tensor([[0.25, -0.5, 1.75], [1.5, 2, 7]], dtype=torch.float64)
A, target = torch.outer(x, z) - torch.eye(3), torch.tensor([2, 0, 0])


def called(module, names, *arguments):
    return {name: getattr(module, name)(*arguments) for name in names.split()}


TRUTHS = {
    **called(F, "relu relu6 leaky_relu elu gelu silu mish softplus softsign logsigmoid hardtanh", x),
    **called(torch, "logit norm argmax argmin diag square rsqrt reciprocal log2 log10 exp2 erfc ceil trunc sgn", x),
    **called(torch, "arcsin arccos arctan asinh atanh", x),
    **called(x, "softmax log_softmax logsumexp cumsum cumprod flip", 0),
    **called(torch, "logaddexp dot outer pow hypot arctan2 remainder maximum minimum heaviside", x, z),
    **called(torch.special, "expit gammaln psi", x),
    **called(torch, "trace inverse", A),
    "acosh": x.acosh(), "var": x.var(correction=0), "std": x.std(correction=0), "normalize": F.normalize(x, dim=0),
    "avg": x.mean(), "product": x.prod(), "mm": A @ A, "transpose": A.T, "eye": torch.eye(3), "len": 3, "ln": x.log(),
    "one_hot": F.one_hot(target).T, "solve": torch.linalg.solve(A, x), "slogdet": A.slogdet()[1], "cot": 1 / x.tan(),
    "trigamma": x.polygamma(1), "clamp": x.clamp(-1, 1), "detach": x,
}  # fmt: skip


@pytest.mark.filterwarnings("ignore::gradproof.errors.SlowFormulaWarning")
def test_each_recipe_has_the_value_of_its_function():
    assert {RECIPES[name] for name in TRUTHS} == set(RECIPES.values())
    lines = ["input x[N], z[N], A[N, N], B[N, N]", "index target[N] in N"]
    for name in TRUTHS:
        words = set(re.findall(r"\w+", RECIPES[name])) - set(
            re.findall(r"(?:sum|prod|mean|amin)\((\w),", RECIPES[name])
        )
        free = ", ".join(f"{index} in N" for index in "ijcn" if index in words)
        lines.append(f"output y_{name}{f'[{free}]' * bool(free)} = {RECIPES[name]}")
    found = gp.derive("\n".join(lines)).forward(*(each.numpy() for each in (x, z, A, A, target)))
    for (name, truth), value in zip(TRUTHS.items(), found, strict=True):
        np.testing.assert_allclose(value, truth, rtol=1e-8, err_msg=name)
