"""What to say to someone who wrote what other notations have and formulas do not."""

import difflib
from collections.abc import Iterable

import numpy as np

from ..builder.expressions import CALLABLE, REDUCTIONS

LATEX = "Write sum(i, x[i]^2) / N for \\frac{1}{N} \\sum_i x_i^{2}."

_LOOKALIKES = {
    "−": "-", "–": "-", "×": "*", "·": "*", "⋅": "*", "∗": "*", "÷": "/", "…": "...", "²": "^2", "³": "^3",
    "≤": "<=", "≥": ">=", "≠": "!=", "∧": "and", "&": "and", "∨": "or", "√": "sqrt(x)", "⌊": "floor(x)",
    "∑": "sum(i, x[i])", "∏": "prod(i, x[i])", "∂": "diff(y[i], x[j])", "%": "i - n * floor(i / n)",
    "@": "sum(k, A[i, k] * B[k, j])", "⊙": "a[i] * b[i]", "?": "where(test, a, b)", "‖": "sqrt(sum(i, x[i]^2))",
}  # fmt: skip
CHARACTERS = {character: f"Write {text} instead." for character, text in _LOOKALIKES.items()} | {
    "|": "Write abs(x) for an absolute value, and or between tests.",
    ":": "There are no slices: give each axis an index, as in x[i, j].",
    ".": "There are no modules or methods: write exp(x[i]), and A[j, i] for a transpose.",
    ";": "Each statement has a line of its own.",
    "\\": "A statement continues only inside open brackets.",
    "{": "Brackets are round, and those of subscripts square.",
    "!": "A factorial is exp(lgamma(n + 1)), and a test is negated by turning it round.",
    "'": "A transpose is A[j, i], and a derivative in a claim is diff(y[i], x[j]).",
}

_WRITTEN_AS = {
    "relu": "max(x[i], 0)",
    "relu6": "clip(x[i], 0, 6)",
    "leaky_relu": "where(x[i] > 0, x[i], 0.01 * x[i])",
    "elu": "where(x[i] > 0, x[i], expm1(x[i]))",
    "gelu": "x[i] * (1 + erf(x[i] / sqrt(2))) / 2",
    "silu swish": "x[i] * sigmoid(x[i])",
    "mish": "x[i] * tanh(log(1 + exp(x[i])))",
    "softplus": "log(1 + exp(x[i]))",
    "softsign": "x[i] / (1 + abs(x[i]))",
    "logsigmoid": "log(sigmoid(x[i]))",
    "logit": "log(x[i] / (1 - x[i]))",
    "hardtanh": "clip(x[i], -1, 1)",
    "heaviside step": "where(x[i] > 0, 1, 0)",
    "softmax": "exp(x[i]) / sum(j, exp(x[j]))",
    "log_softmax": "x[i] - log(sum(j, exp(x[j])))",
    "logsumexp lse": "log(sum(j, exp(x[j])))",
    "logaddexp": "log(exp(x[i]) + exp(z[i]))",
    "cumsum": "sum(j, where(j <= i, x[j], 0))",
    "cumprod": "prod(j, where(j <= i, x[j], 1))",
    "var variance": "mean(j, (x[j] - mean(k, x[k]))^2)",
    "std": "sqrt(mean(j, (x[j] - mean(k, x[k]))^2))",
    "norm": "sqrt(sum(j, x[j]^2))",
    "normalize": "x[i] / sqrt(sum(j, x[j]^2))",
    "average avg": "mean(j, x[j])",
    "product": "prod(j, x[j])",
    "argmax": "amin(j, where(x[j] == amax(k, x[k]), j, N))",
    "argmin": "amin(j, where(x[j] == amin(k, x[k]), j, N))",
    "dot inner": "sum(j, x[j] * z[j])",
    "outer": "x[i] * z[j]",
    "matmul mm einsum": "sum(k, A[i, k] * B[k, j])",
    "transpose": "A[j, i]",
    "trace tr": "sum(k, A[k, k])",
    "diag": "delta(i, j) * x[i]",
    "eye": "delta(i, j)",
    "one_hot": "delta(c, target[n])",
    "flip": "x[N - 1 - i]",
    "len size": "N",
    "inverse": "inv(p, q, A[p, q])[i, j]",
    "solve": "sum(j, inv(p, q, A[p, q])[i, j] * x[j])",
    "slogdet": "logdet(p, q, A[p, q])",
    "pow power": "x[i]^z[i]",
    "square": "x[i]^2",
    "rsqrt": "1 / sqrt(x[i])",
    "reciprocal": "1 / x[i]",
    "hypot": "sqrt(x[i]^2 + z[i]^2)",
    "ln": "log(x[i])",
    "log2": "log(x[i]) / log(2)",
    "log10": "log(x[i]) / log(10)",
    "exp2": "2^x[i]",
    "expit logistic sigma σ": "sigmoid(x[i])",
    "erfc": "1 - erf(x[i])",
    "cot": "1 / tan(x[i])",
    "arcsin": "asin(x[i])",
    "arccos": "acos(x[i])",
    "arctan": "atan(x[i])",
    "arctan2": "atan2(x[i], z[i])",
    "asinh arcsinh": "log(x[i] + sqrt(x[i]^2 + 1))",
    "acosh arccosh": "log(x[i] + sqrt(x[i]^2 - 1))",
    "atanh arctanh": "(log1p(x[i]) - log1p(-x[i])) / 2",
    "gammaln loggamma": "lgamma(x[i])",
    "psi": "digamma(x[i])",
    "trigamma": "polygamma(1, x[i])",
    "ceil": "-floor(-x[i])",
    "trunc": "sign(x[i]) * floor(abs(x[i]))",
    "mod remainder": "x[i] - z[i] * floor(x[i] / z[i])",
    "sgn": "sign(x[i])",
    "clamp": "clip(x[i], -1, 1)",
    "maximum": "max(x[i], z[i])",
    "minimum": "min(x[i], z[i])",
    "detach stop_gradient sg": "stop(x[i])",
}
RECIPES = {name: text for names, text in _WRITTEN_AS.items() for name in names.split()}
"""Functions that are no part of the language, as it writes them."""
_REMARKS = {
    "gamma": "For x > 0 it is exp(lgamma(x[i])).",
    "range": "A range is its size alone: sum(j in N, ...).",
    "not": "Turn the test round, or swap the branches of its where.",
    "rand": "Declare the draws as an argument: noise u[N].",
}


def suggestion(name: str, known: Iterable[str], cutoff: float = 0.5) -> str:
    by_case = {each.casefold(): each for each in known}
    close = difflib.get_close_matches(name.casefold(), by_case, n=1, cutoff=cutoff)
    return f"Did you mean {by_case[close[0]]}?" if close else ""


def reduction_in(name: str) -> str | None:
    """The reduction that `sum_i` or `max_j` stands for."""
    stem, _, index = name.partition("_")
    found = next((each for each in (stem, f"a{stem}") if each in REDUCTIONS), {"Σ": "sum", "Π": "prod"}.get(stem))
    return found if len(index) == 1 else None


def for_function(name: str) -> str:
    """A name that looks like a function of the language is a slip only if it means nothing else."""
    import scipy.special

    word = name.casefold()
    for known, text in RECIPES.items():
        if word.replace("_", "") == known.replace("_", ""):
            return f"It is written {text}."
    if word in _REMARKS:
        return _REMARKS[word]
    if reduction := reduction_in(name):
        return f"Write {reduction}({name[-1]}, ...)."
    means_another = word not in CALLABLE and (word in dir(np) or word in dir(scipy.special))
    slips = [each for each in CALLABLE if abs(len(each) - len(word)) <= 1 and each[0] == word[0] and not means_another]
    return (
        suggestion(word, slips, cutoff=0.66) or "Write it out as a definition; the functions are in docs/language.md."
    )
