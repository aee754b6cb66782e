"""What an error says a missing function is written as has that function's value."""

import re

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import gradproof as gp
from gradproof.symbolic.parse.hints import RECIPES

x, z = torch.tensor([[0.25, -0.5, 0.75], [1.5, 2, 7]], dtype=torch.float64)
A, target = torch.outer(x, z) - torch.eye(3), torch.tensor([2, 0, 0])
TRUTHS = {
    **{name: getattr(F, name)(x) for name in "relu relu6 leaky_relu elu gelu silu mish softplus softsign".split()},
    **{name: getattr(F, name)(x) for name in "logsigmoid hardtanh".split()},
    **{name: getattr(x, name)() for name in "logit norm argmax argmin diag square rsqrt reciprocal log2 log10".split()},
    **{name: getattr(x, name)() for name in "exp2 erfc arcsin arccos arctan asinh acosh atanh ceil trunc sgn".split()},
    **{name: getattr(x, name)(0) for name in "softmax log_softmax logsumexp cumsum cumprod flip".split()},
    **{name: getattr(x, name)(z) for name in "logaddexp dot outer pow hypot arctan2 remainder maximum minimum".split()},
    **{name: getattr(torch.special, name)(x) for name in "expit gammaln psi".split()},
    **{"var": x.var(correction=0), "std": x.std(correction=0), "normalize": F.normalize(x, dim=0), "avg": x.mean()},
    **{"product": x.prod(), "mm": A @ A, "transpose": A.T, "trace": A.trace(), "eye": torch.eye(3), "len": 3},
    **{"one_hot": F.one_hot(target).T, "inverse": A.inverse(), "solve": torch.linalg.solve(A, x), "ln": x.log()},
    **{"slogdet": A.slogdet()[1], "cot": 1 / x.tan(), "trigamma": x.polygamma(1), "clamp": x.clamp(-1, 1)},
    **{"step": x.heaviside(z), "detach": x},
}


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
