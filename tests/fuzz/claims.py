"""Hypothesis strategies for a formula with true claims: about recurrences, reindexed sums, products and matrices."""

import re

from hypothesis import strategies as st

from tests.fuzz.formulas import picker

# Each is a step in the state H and the entry X, with its slope in each.
STEPS = [
    ("H + X", "1", "1"),
    ("m[t] * H + X", "m[t]", "1"),
    ("X * H", "X", "H"),
    ("s * H + (1 - s) * X", "s", "(1 - s)"),
    ("tanh(s * H + X)", "s * (1 - h[t]^2)", "(1 - h[t]^2)"),
    ("H + X * H^2", "(1 + 2 * X * H)", "H^2"),
    ("where(m[t] > 0, H, X)", "where(m[t] > 0, 1, 0)", "where(m[t] > 0, 0, 1)"),
]
# Each is a step, its start, and the state written out. `{seen}` tests that step k is this one or came before,
# `{gap}` counts the steps between them, and `{age}` those before this one.
SOLVED = [
    ("H + p[t]", "b", "b + sum(k in J, where({seen}, p[k], 0))"),
    ("H + p[t]^2", "0", "sum(k in J, where({seen}, p[k]^2, 0))"),
    ("H * p[t]", "1", "prod(k in J, where({seen}, p[k], 1))"),
    ("H * exp(p[t])", "b", "b * exp(sum(k in J, where({seen}, p[k], 0)))"),
    ("H / 2 + p[t]", "0", "sum(k in J, where({seen}, 2^-({gap}) * p[k], 0))"),
    ("H + b", "0", "({age} + 1) * b"),
    ("H + 2 * ({age}) + b", "0", "({age} + 1) * ({age} + b)"),
    ("2 * H", "b", "2^({age} + 1) * b"),
    ("H * p[t] + b * (1 - p[t])", "b", "b"),
    ("max(H, p[t])", "b", "max(b, amax(k in J, where({seen}, p[k], b)))"),
    ("m[t] * H + p[t]", "0", "sum(k in J, where({seen}, p[k] * prod(l in J, where({between}, m[l], 1)), 0))"),
]
TERMS = ["p[{}]", "p[{}]^2", "p[{0}] * m[{0}]", "({0}) * p[{0}]", "exp(p[{}])"]
# F(e) is a term at e.
REINDEXED = [
    "sum(k in J, F(J - 1 - k)) = sum(k in J, F(k))",
    "prod(k in J, F(J - 1 - k)) = prod(k in J, F(k))",
    "amax(k in J, F(J - 1 - k)) = amax(k in J, F(k))",
    "sum(k in J - 1, F(k + 1)) + F(0) = sum(k in J, F(k))",
    "prod(k in J - 1, F(k + 1)) * F(0) = prod(k in J, F(k))",
    "sum(k in J - 2, F(k + 2)) = sum(k in J, where(k >= 2, F(k), 0))",
    "sum(k in J + 2, where(0 <= k - 1 < J, F(k - 1), 0)) = sum(k in J, F(k))",
    "sum(k in J - 1, F(k + 1) - F(k)) = F(J - 1) - F(0)",
    "sum(k in floor((J + 1) / 2), F(2 * k)) + sum(k in floor(J / 2), F(2 * k + 1)) = sum(k in J, F(k))",
    "sum(k in J, where(3 * k + 1 < J, F(3 * k + 1), 0)) = sum(k in J, where(k - 3 * floor(k / 3) == 1, F(k), 0))",
    "sum(k in J, l in 2, where(2 * k + l < J, F(2 * k + l), 0)) = sum(k in J, F(k))",
    "sum(k in 2 * J, F(floor(k / 2))) = 2 * sum(k in J, F(k))",
    "sum(k in J, where(k <= i, F(k) * m[i - k], 0)) + 0 * p[i] = sum(k in J, where(k <= i, F(i - k) * m[k], 0))",
    "sum(k in J, where(i + k < J, F(i + k), 0)) + 0 * p[i] = sum(k in J, where(k >= i, F(k), 0))",
    "sum(k in J, l in J, where(l <= k, F(l), 0)) = sum(k in J, (J - k) * F(k))",
    "sum(k in J, l in M, where(k + l < J, F(k + l) * z[l], 0)) = sum(k in J, l in M, where(l <= k, F(k) * z[l], 0))",
    "sum(k in J - M + 1, l in M, F(k + l) * z[l]) = sum(k in J - M + 1, l in M, F(k + M - 1 - l) * z[M - 1 - l])",
]
OTHERS = [
    ("prod(k, x[k])", "dx[i] = dy * prod(k in N, where(k == i, 1, x[k]))"),
    ("prod(k, x[k])", "dx[i] * x[i] = dy * y"),
    ("prod(k, x[k])", "dx[i] = dy * y / x[i]"),
    ("prod(k, exp(x[k]))", "y = exp(sum(k, x[k]))"),
    ("log(prod(k, x[k]))", "dx[i] = dy / x[i]"),
    ("log(prod(k, x[k]^2))", "y = 2 * sum(k, log(abs(x[k])))"),
    ("logdet(k, l, o[k, l])", "do[i, j] = dy * inv(k, l, o[k, l])[j, i]"),
    ("logdet(k, l, o[k, l])", "y = logdet(k, l, o[l, k])"),
    ("logdet(k, l, 2 * o[k, l])", "y = N * log(2) + logdet(k, l, o[k, l])"),
    ("logdet(k, l, o[k, l])", "sum(n, o[i, n] * inv(k, l, o[k, l])[n, j]) = delta(i, j)"),
    ("logdet(k, l, o[k, l])", "sum(i, j, do[i, j] * o[i, j]) = N * dy"),
    (
        "sum(n, inv(k, l, o[k, l])[n, n])",
        "do[i, j] = -dy * sum(n, inv(k, l, o[k, l])[j, n] * inv(k, l, o[k, l])[n, i])",
    ),
    ("sum(k, log1p(expm1(x[k])))", "dx[i] = dy"),
    ("sum(k, cosh(x[k])^2 - sinh(x[k])^2)", "y = N"),
    ("sum(k, tan(atan(x[k])))", "y = sum(k, x[k])"),
    ("sum(k, asin(x[k] / 2) + acos(x[k] / 2))", "y = N * pi / 2"),
    ("sum(k, atan2(x[k], s))", "dx[i] = dy * s / (x[i]^2 + s^2)"),
    ("sum(k, lgamma(x[k] + 1) - lgamma(x[k]))", "dx[i] = dy / x[i]"),
    ("sum(k, max(x[k], 0))", "dx[i] = dy * where(x[i] > 0, 1, where(x[i] < 0, 0, 1 / 2))"),
    ("sum(k, clip(x[k], -1, s))", "ds = dy * sum(k, where(x[k] > s or s < -1, 1, 0))"),
    ("amax(k, x[k])", "dx[i] = where(x[i] >= y, dy / sum(k, where(x[k] >= y, 1, 0)), 0)"),
    ("sum(k, digamma(x[k]))", "dx[i] = dy * polygamma(1, x[i])"),
    (
        "sum(k, where(x[k] > 0 and s > 0 or x[k] < -1, x[k], 0))",
        "dx[i] = where(x[i] < -1 or s > 0 and x[i] > 0, dy, 0)",
    ),
    ("sum(k, where(0 <= floor(x[k]) < M, z[floor(x[k])], 0))", "dz[j] = dy * sum(k, where(j <= x[k] < j + 1, 1, 0))"),
    ("sum(k, z[min(max(floor(x[k]), 0), M - 1)])", "sum(j, dz[j]) = N * dy"),
]
DECLARATIONS = ["input p[J]", "input z[M]", "input x[N]", "input o[N, N]", "input s", "input b", "data m[J]"]
DECLARATIONS += ["const P = 0", "const S = 2", "const D = 1"]


def filled(template, **parts):
    return re.sub(r"\b[A-Z]\b", lambda found: parts.get(found[0], found[0]), template)


class Direction:
    """The words for a recurrence that reads `by` steps back, or ahead."""

    def __init__(self, is_forward, by):
        back, ahead = (f"t - {by}", f"t >= {by}"), (f"t + {by}", f"t < J - {by}")
        (self.last, self.has_last), (self.next, self.has_next) = (back, ahead) if is_forward else (ahead, back)
        self.end = "J - 1" if is_forward else "0"
        self.words = (
            {"seen": "k <= t", "gap": "t - k", "age": "t", "between": "k < l <= t", "later": "k >= t"}
            if is_forward
            else {"seen": "k >= t", "gap": "k - t", "age": "J - 1 - t", "between": "t <= l < k", "later": "k <= t"}
        )

    def before(self, name, start):
        return f"where({self.has_last}, {name}[{self.last}], {start})"

    def after(self, term):
        """`term` at the step that reads this one, if there is one."""
        return f"where({self.has_next}, " + re.sub(r"\bt\b", f"({self.next})", term) + ", 0)"


def backward(pick):
    """The gradient of a recurrence, one step of it."""
    way, (step, in_state, in_entry) = Direction(pick([True, False]), pick([1, 1, 2])), pick(STEPS)
    parts = {"H": way.before("h", "b"), "X": "p[t]"}
    step, in_state, in_entry = (filled(each, **parts) for each in (step, in_state, in_entry))
    output, direct = pick(
        [
            ("y[t] = h[t]", "dy[t]"),
            ("y[t] = h[t]^2", "2 * h[t] * dy[t]"),
            (f"y = h[{way.end}]", f"delta(t, {way.end}) * dy"),
        ]
    )
    whole = f"{direct} + {way.after(f'{in_state} * dh[t]')}"
    claims = [
        f"dh[t] = {whole}",
        f"dp[t] = {in_entry} * dh[t]",
        f"db = sum(t, where({way.has_last}, 0, {in_state} * dh[t]))",
        f"dp[t] = {in_entry} * dh[t] = {in_entry} * ({whole})",
        f"diff(h[t], p[t]) = {in_entry}",
        "dh[t] = through[t]",
    ]
    return [f"h[t in J] = {step}", f"output {output}", f"let through[t in J] = {whole}"], claims


def mutual(pick):
    way = Direction(pick([True, False]), pick([1, 1, 2]))
    lines = [f"f[t in J] = m[t] * {way.before('g', 'b')} + p[t]", f"g[t in J] = tanh(f[t]) + s * {way.before('f', 0)}"]
    claims = [
        f"dg[t] = dy[t] + {way.after('m[t] * df[t]')}",
        f"df[t] = dg[t] * (1 - tanh(f[t])^2) + {way.after('s * dg[t]')}",
        f"ds = sum(t, dg[t] * {way.before('f', 0)})",
        "dp[t] = df[t]",
    ]
    return [*lines, "output y[t] = g[t]"], claims


def solved(pick):
    """What needs induction."""
    way, (step, start, state) = Direction(pick([True, False]), 1), pick(SOLVED)
    own, twin = (filled(step.format(**way.words), H=way.before(name, start)) for name in "hg")
    claims = [f"h[t] = {state.format(**way.words)}"] * 2 + ["h[t] = g[t]", "y[t] = h[t] = g[t]"]
    if step == "H + p[t]":
        claims += [f"dp[t] = sum(k, where({way.words['later']}, dy[k], 0))", "db = sum(t, dy[t])"]
        claims += [f"diff(h[t], p[k]) = where({way.words['seen']}, 1, 0)", f"h[{way.end}] = b + sum(k, p[k])"]
    return [f"h[t in J] = {own}", f"g[t in J] = {twin}", "output y[t] = h[t]"], claims


def convolution(pick):
    parts = {"S": pick("1123S"), "D": pick("1112D"), "P": pick("0012P")}
    count, place = "floor((J + 2 * P - D * (M - 1) - 1) / S) + 1", "S * i + D * k - P"

    def spread(tap):
        source = f"floor((j + P - D * {tap}) / S)"
        lands = f"S * {source} == j + P - D * {tap} and 0 <= {source} < {count}"
        return f"sum(k in M, where({lands}, z[{tap}] * dy[{source}], 0))"

    claims = [
        f"dp[j] = {spread('k')}",
        f"dp[j] = {spread('(M - 1 - k)')}",
        f"dp[j] = sum(i, k, where({place} == j, z[k] * dy[i], 0)) = {spread('k')}",
        f"dz[k] = sum(i, where(0 <= {place} < J, p[{place}] * dy[i], 0))",
        f"dz[k] = sum(j, i, where({place} == j, p[j] * dy[i], 0))",
    ]
    line = f"output y[i in {count}] = sum(k in M, where(0 <= {place} < J, z[k] * p[{place}], 0))"
    return [filled(line, **parts)], [filled(claim, **parts) for claim in claims]


def reindexed(pick):
    term = pick(TERMS)
    claim = re.sub(r"F\(((?:[^()]|\([^()]*\))*)\)", lambda found: f"({term.format(found[1])})", pick(REINDEXED))
    return ["output y[t] = p[t]"], [claim]


def other(pick):
    body, claim = pick(OTHERS)
    return [f"output y = {body}"], [claim]


def claimed(pick):
    """The text of a formula, whose last line is a true claim."""
    lines, options = pick([backward, solved, convolution, reindexed, mutual, other])(pick)
    claim = pick(options)
    lines = [line for line in lines if not line.startswith("let ") or "through" in claim]
    used = set(re.findall(r"\w+", " ".join([*lines, claim])))
    used |= {"p"} if "J" in used else set()
    declared = [line for line in DECLARATIONS if {(name := line.split()[1][0]), f"d{name}"} & used]
    return "\n".join([*declared, *lines, f"claim {claim}"])


@st.composite
def claims(draw):
    return claimed(picker(draw))
