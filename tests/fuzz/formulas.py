"""Hypothesis strategies for whole formulas, and for the points to run them at."""

import math
import random
import re
from dataclasses import dataclass

import numpy as np
from hypothesis import strategies as st

from tests.fuzz.interpreter import Formula, Run

DECLARATIONS = {
    "x": "input x[N]",
    "w": "input w[N, M]",
    "z": "input z[M]",
    "s": "input s",
    "e": "input e[..., N]",
    "v": "input v[(M, 2)]",
    "m": "data m[N]",
    "r": "noise r[N]",
    "t": "index t[N] in M",
    "u": "index u[M] in N or -1",
    "c": "const c = 0.5",
    "o": "input o[N, N]",
    "p": "input p[J]",
    "q": "input q[J, M]",
    "y": "input y[J, N]",
    "A": "input A[M, M]",
    "P": "const P = 0",
    "S": "const S = 2",
    "D": "const D = 1",
}
SHAPES = {"x": ["N"], "w": ["N", "M"], "z": ["M"], "s": [], "m": ["N"]}
SHAPES |= {"e": ["...", "N"], "v": ["M", "2"], "r": ["N"]}
RANGES = [*"NMNMNMNNNNMNM2", "N - 1", "N - 2", "N - M + 1", "N + 1", "2 * N - 1", "floor(N / 2)", "min(M, 2)", "N + P"]

# In a template, each capital stands for a new part: E an expression, L a leaf, I a whole number, T a test.
# `@` is a new index with its range, and is in scope to its right. `%` is a row `a` and a column `b`, and `$` a
# subscript for either.
FORMS = [
    *["E * E", "E + E", "E - E", "L * L", "L * L * L", "E / L", "L / L * 3", "2 * L / 3", "L / L / L", "-E"],
    *["sum(@, E)", "sum(@, E)", "sum(@, L * L)", "sum(@, @, E)", "sum(@, E + L)", "mean(@, E)"],
    *["amax(@, E)", "amin(@, E)"],
    *["where(T, E, 0)", "where(T, E, E)", "where(T, 0, E)", "where(T, 1, -1)", "where(T, 1, 0) * E"],
    *["sum(@, where(T, L * L, 0))", "sum(@, @, where(T, where(T, where(T, 1, 0), 0), 0))", "sum(@, delta(I, I) * E)"],
    *["E^2", "L^3", "L^-2", "sqrt(E)", "sqrt(c + E^2)", "(1 + L^2)^(-3/2)", "(2 + sin(L))^L", "L^I", "(L * L)^2"],
    *["exp(E)", "log(E)", "tanh(E)", "sigmoid(E)", "erf(E)", "sin(E)", "cos(E)", "exp(I - I) * L", "sqrt((I - I)^2)"],
    *["abs(E)", "sign(E)", "floor(E)", "round(E)", "max(E, E)", "min(E, L)", "clip(E, -1, 1)", "clip(E, L, L)"],
    *["stop(E) * L", "surrogate(E, E)", "round(I / 2) * L", "floor(I / I)", "I / N"],
    *["sum(@, E / N)", "sum(@, where(T, L / sqrt(M), 0))", "L / sum(@, L) * N"],
    *["sum(@, (L^3 - L^3)^2) / (2 + sum(@, L^4))", "sum(@, L^4 * L) / (c + L^2)^2", "sum(@, @, delta(I, I) * L / N)"],
    *["log(sum(@, exp(E)))", "log(sum(@, L * exp(L)))", "log(sum(@, abs(L) * exp(L)))", "log(1 + exp(E))"],
    *["exp(L) / sum(@, exp(L))", "sum(@, L * exp(L)) / sum(@, L * exp(L))", "1 / (1 + exp(-E))", "log(sigmoid(E))"],
    *["log(L * exp(L) + exp(L))", "log(sum(@, where(T, exp(L), 0)))", "L * exp(L) / (L + exp(L))"],
    "L / sqrt(sum(@, L^2))",
    "log(sum(a in N, max(-x[a], 0) * exp(32 * x[a] + L)))",
    "sum(a in N, b in M, where(x[a] > 0, where(z[b] > 0, where(T, 1, 0), 0), 0)) * L",
    "log(sum(@, exp(L) / sum(@, exp(L)) * exp(L)))",
    "sum(@, L * L) / (sqrt(sum(@, L^2)) * sqrt(sum(@, L^2)))",
    "clip(L / stop(amax(@, abs(L))) * 127, -127, 127)",
    *["prod(@, E)", "prod(@, L)", "prod(@, @, L)", "prod(@, where(T, L, 1))", "prod(@, 1 - L) * L", "log(prod(@, E))"],
    *["logdet(%, o[a, b])", "logdet(%, 3 * delta(a, b) + E)", "logdet(%, o[b, a] * L + L)", "exp(logdet(%, o[a, b]))"],
    *["inv(%, o[a, b])[$, $]", "inv(%, 3 * delta(a, b) + E)[$, $]", "sum(#, L * inv(%, o[a, b] + L)[k, $])"],
    *["sum(#, inv(%, where(a >= b, o[a, b], 0))[k, k])", "where(T, logdet(%, L * o[a, b]), L)"],
    "logdet(a in M, b in M, delta(a, b) + sum(k in N, w[k, a] * w[k, b]))",
    *["log1p(E)", "expm1(E)", "tan(E)", "asin(E / 2)", "acos(E / 2)", "atan(E)", "atan2(E, L)", "sinh(E)", "cosh(E)"],
    *["lgamma(E)", "digamma(E)", "polygamma(1, L)", "polygamma(2, c + L^2)", "log1p(exp(E))"],
]
# Definitions over `i in N` that are unsafe or special in some entries, and forms that read one as F under `#`, which is
# `k in N`. Drawn freely, the two would seldom meet.
HAZARDS = ["i / N", "exp(100 * i) * L", "sqrt(L)", "log(L)", "exp(L) / sum(@, exp(L))"]
READERS = [
    *["sum(#, where(T, F * L, 0))", "sum(#, where(k <= I, F * L, 0))", "sum(#, where(k == 0, F * L, 0))"],
    *["sum(#, F * L * L)", "log(sum(#, F * exp(L)))"],
    "sum(a in N, b in M, where(a == 0, sum(#, where(k <= a, F * w[k, b], 0)), L))",
]
TESTS = [
    *["L > 0", "L > 0", "L >= L", "L == L", "L != 0", "E < L", "-1 <= L <= 1", "L / L * 3 <= 3"],
    *["I <= I", "I <= I", "I == I", "I != I", "I > 0", "I < N / 2", "I * 0.1 <= 0.3", "I + 6 < 7 * (N + 97) / 100"],
    *["abs(I - N / 3) <= 2 / 3", "(I + 1) / N > 0.6"],
    *["T and T", "T or T", "(T or T) and T", "T or T and T"],
]
WHOLE = [
    *["{i}"] * 8,
    *[
        "{i} + 1",
        "{i} - 1",
        "{i} + {j}",
        "{i} - {j}",
        "2 * {i}",
        "{i} * {j}",
        "N - 1 - {i}",
        "floor({i} / 2)",
        "0",
        "N",
        "{i} - P",
    ],
    "{i} * 2654435761 - 3 * floor({i} * 2654435761 / 3)",
]
COMPUTED = ["floor({0})", "floor({0}) + 1", "floor(2 * abs({0}))", "round({0})", "min(max(floor({0}), 0), {1} - 1)"]
WHOLE_CONSTANTS = {"P": [0, 0, 1, 2], "S": [1, 2, 2, 3], "D": [1, 1, 2]}
LONG = [4, 5, 5, 6, 6, 7, 7, 8, 9]
"""Further lengths for J, the axis of steps and windows."""
SMALL = ((2,), (1,), (1,), (1, 1), (1, 1))
GUARDED_ROOTS = ["where({0} > 0, sqrt({0}) * {1}, 0)", "where({0} > 0, log({0}), {1})", "where({0} == 0, 0, {1} / {0})"]


class Writer:
    """Draws the text of one formula. A scope maps each index to its range."""

    def __init__(self, pick):
        self.pick = pick
        self.shapes = {"x": ["N"]} | {name: SHAPES[name] for name in (self.pick("wwzsev"), self.pick("xzsmr"))}
        self.ranges = [*RANGES, *["..."] * 8 * ("e" in self.shapes), *["2"] * 3 * ("v" in self.shapes)]
        self.guards = []
        """Tests that keep a subscript on its axis, and that no `where` holds yet."""

    def formula(self, depths):
        lines, has_hazard = [], len(depths) > 1 and self.pick([False] * 4 + [True])
        for name, depth in zip("fgh", depths, strict=False):
            scope = {index: self.pick(self.ranges) for index in "ij"[: self.pick([1, 0, 1, 2])]}
            if has_hazard and not lines:
                scope = {"i": "N"}
            binders = [f"{index} in {size}" for index, size in scope.items()]
            is_split = len(scope) == 2 and "..." not in scope.values() and self.pick([False] * 3 + [True])
            head = entry(name, [f"({', '.join(binders)})"] if is_split else binders)
            is_output = len(lines) == len(depths) - 1 or self.pick([False] * 5 + [True])
            if has_hazard and len(lines) < 2:
                body = self.filled(self.pick(READERS if lines else HAZARDS), scope, 1)
            else:
                body = self.expression(scope, depth)
            lines.append(f"{'output ' * is_output}{head} = {body}")
            self.shapes[name] = list(scope.values())
        return self.declared(lines)

    def declared(self, lines):
        used = {"x", *re.findall(r"\w+", " ".join(lines))}
        used |= {"e"} & self.shapes.keys()
        used |= {"z"} if used & {"M", "t"} and not used & {"w", "u", "v"} else set()
        used |= {"p"} if "J" in used and not used & {"q", "y"} else set()
        return "\n".join([*(line for name, line in DECLARATIONS.items() if name in used), *lines])

    def expression(self, scope, depth):
        if depth == 0:
            return self.guarded(self.leaf(scope))
        if self.pick([False] * 15 + [True]):
            return self.pick(GUARDED_ROOTS).format(self.expression(scope, 0), self.expression(scope, depth - 1))
        return self.guarded(self.filled(self.pick(FORMS), scope, depth))

    def guarded(self, text):
        while self.guards:
            text = f"where({self.guards.pop()}, {text}, {self.pick('001')})"
        return text

    def filled(self, template, scope, depth):
        scopes, text = [scope], ""
        for character in template:
            scope = scopes[-1]
            if character in "()":
                scopes = [*scopes, scope] if character == "(" else scopes[:-1]
            if character == "@":
                # The name may shadow one in scope, but not one of the same reduction.
                index = self.pick([name for name in "kkllij" if not re.search(rf"{name} in [^@]*, $", text)] or "n")
                scopes[-1] = {name: size for name, size in scope.items() if name != index}
                scopes[-1][index] = self.pick(self.ranges)
                character = f"{index} in {scopes[-1][index]}"
            elif character == "#":
                scopes[-1], character = scope | {"k": "N"}, "k in N"
            elif character == "%":
                scopes[-1], character = scope | {"a": "N", "b": "N"}, "a in N, b in N"
            elif character == "$":
                character = self.subscript("N", scope)
            elif character == "F":
                character = self.special(scope)
            elif character in "EL":
                character = f"({self.expression(scope, self.pick([depth - 1, depth - 1, 0]) * (character == 'E'))})"
            elif character == "I":
                character = f"({self.guarded(self.whole(scope))})" if "delta" not in template else self.index(scope)
            elif character == "T":
                character = self.filled(self.pick(TESTS), scope, 1)
            text += character
        return text

    def special(self, scope):
        """What F stands for."""
        return "f[k]"

    def recent(self, names):
        """The later of the names are likelier."""
        return self.pick([*names[-1:] * 2, *names[::-1]])

    def whole(self, scope):
        if scope and self.pick([False] * 5 + [True]):
            name, size = self.pick([("t", "N"), ("u", "M")])
            return f"{name}[{self.subscript(size, scope)}]"
        indices = list(scope) or ["1"]
        return self.pick(WHOLE).format(i=self.recent(indices), j=self.pick(indices))

    def index(self, scope):
        text = self.whole(scope)
        has_guards, self.guards = bool(self.guards), []
        return self.recent(list(scope)) if has_guards else text

    def leaf(self, scope):
        fitting = [name for name, shape in self.shapes.items() if set(shape) <= set(scope.values())]
        fitting.sort(key=lambda name: bool(self.shapes[name]))
        names = self.pick([fitting or list(self.shapes)] * 8 + [list(self.shapes)] * 2 + [["c", "3"]])
        name = self.recent(names)
        return entry(name, [self.subscript(size, scope) for size in self.shapes.get(name, ())])

    def subscript(self, size, scope):
        fitting = [index for index, over in scope.items() if over == size]
        if fitting and self.pick([True] * 6 + [False]):
            return self.recent(fitting)
        length = "sum(..., 1)" if size == "..." else size
        text = self.computed(length, scope) if self.pick([False] * 4 + [True]) else self.whole(scope)
        if text[0] in "tu" and size != {"t": "M", "u": "N"}[text[0]]:
            text += " + 1"
        if self.pick([True] * 7 + [False]):
            self.guards.append(f"0 <= {text} < {length}")
        return text

    def computed(self, length, scope):
        waiting, self.guards = self.guards, []
        text = self.pick(COMPUTED).format(self.expression(scope, 0), length)
        self.guards = waiting
        return text


def entry(name, subscripts):
    return f"{name}[{', '.join(subscripts)}]" if subscripts else name


def picker(draw):
    """A function that draws one of some options, and shrinks towards the first."""
    return lambda options: options[draw(st.integers(0, len(options) - 1))]


@st.composite
def formulas(draw, depths=(*SMALL, (1, 2), (2, 1), (3,), (1, 1, 1))):
    """Each of `depths` has, for each definition, how deeply its forms nest."""
    return Writer(picker(draw)).formula(draw(st.sampled_from(depths)))


@dataclass
class Point:
    sizes: dict
    """With the constants that are whole numbers, which a call may set."""
    arrays: dict
    """The arguments, and a cotangent for each output. All are numbers that float32 holds."""
    scale: float


def point(formula: Formula, rng: random.Random, *, plain=False):
    """Unless `plain`, an axis may be empty, and the values may be huge, tiny or far apart in an exponent."""
    lengths = [1, 2, 2, 3, 3, 3, 4] + [0] * (not plain)
    names = {size.id for shape in formula.shapes.values() for size in shape if hasattr(size, "id")} | {"N", "M"}
    sizes = {name: rng.choice(lengths + LONG * (name == "J")) for name in sorted(names)}
    sizes |= {name: rng.choice(values) for name, values in WHOLE_CONSTANTS.items() if name in formula.constants}
    scale = 1 if plain else rng.choice([1, 1, 1, 1, 32, 2.0**40, 2.0**-40])
    pools = [[n / 4 for n in range(-8, 9)], [n / 4 for n in range(1, 9)], [-1, 0, 0, 1, 2]]
    pool = rng.choice(pools + [[rng.gauss(0, 1) for _ in range(8)]] * (not plain))
    run, arrays = Run(formula, sizes, {}), {}
    for name in [*formula.kinds, *(f"d{name}" for name in formula.outputs)]:
        shape = [max(length, 0) for length in run.lengths(name)]
        if name in formula.choices:
            limit, sentinels = formula.choices[name]
            options, dtype = [*range(run.whole(limit, {})), *sentinels] or [0], np.int64
        elif formula.kinds.get(name) == "noise":
            options, dtype = [n / 8 for n in range(8)], np.float32
        elif name in formula.kinds:
            options, dtype = [scale * value for value in pool], np.float32
        else:
            options, dtype = [-1.5, -1, 0.75, 1, 1.25, 2], np.float32
        arrays[name] = np.array(rng.choices(options, k=math.prod(shape)), dtype).reshape(shape)
    return Point(sizes, arrays, scale)
