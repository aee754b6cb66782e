"""Pairs of random expressions that agree at ordinary points. Some are identities; the rest differ only at a kink, a
tie or a small size, which is where an unsound rule would show. Values come from plain Python, not from gradproof."""

import itertools
import math
import random
from collections import defaultdict
from fractions import Fraction

FORMULA = "input x[N], z[N]\noutput y[i] = x[i] * z[i]"


def sign(a):
    return (a > 0) - (a < 0)


def root(a):
    exact = Fraction(math.isqrt(a.numerator), math.isqrt(a.denominator)) if isinstance(a, Fraction) else None
    return exact if exact is not None and exact**2 == a else math.sqrt(a)


UNARY = {
    "abs({})": abs,
    "sign({})": sign,
    "(-{})": lambda a: -a,
    "({}^2)": lambda a: a * a,
    "(1 / {})": lambda a: Fraction(1) / a,
    "sqrt({})": root,
    "floor({})": math.floor,
    "round({})": round,
    "clip({}, -1, 1)": lambda a: min(max(a, -1), 1),
    "exp({})": lambda a: math.exp(a) if a else 1,
    "log({})": lambda a: math.log(a) if a != 1 else 0,
}
BINARY = {
    "({} + {})": lambda a, b: a + b,
    "({} - {})": lambda a, b: a - b,
    "({} * {})": lambda a, b: a * b,
    "({} / {})": lambda a, b: a / (Fraction(1) * b),
    "max({}, {})": max,
    "min({}, {})": min,
}
TESTS = {">": {1}, ">=": {0, 1}, "<": {-1}, "<=": {-1, 0}, "==": {0}, "!=": {-1, 1}}
REDUCTIONS = {"sum": sum, "amax": max, "amin": min}


def settled(value):
    """Undo the rounding in exp(log(2)), which would otherwise tip a test."""
    near = Fraction(value).limit_denominator(64)
    return near if abs(near - value) < 1e-11 * abs(value) or not value else value


def expression(rng, depth, indices):
    """Text, and a function from a point to its value."""
    kind = rng.choice(["unary", "unary", "binary", "binary", "where", "reduction"]) if depth else "leaf"
    if kind == "leaf":
        i, j, name, n = rng.choice(indices), rng.choice(indices), rng.choice("xxz"), rng.choice([0, 1, 1, 2])
        entry = f"{name}[{i}]", lambda at: at[name][at[i]]
        delta = f"delta({i}, {j})", lambda at: int(at[i] == at[j])
        return rng.choice([entry] * 6 + [(str(n), lambda at: n)] * 2 + [delta, (i, lambda at: at[i])])

    def part(indices=indices):
        return expression(rng, rng.randrange(depth), indices)

    if kind == "reduction":
        index, name = f"k{len(indices)}", rng.choice(["sum", "sum", "amax", "amin"])
        text, body = part([*indices, index, index])
        return f"{name}({index} in N, {text})", lambda at: REDUCTIONS[name](
            [body({**at, index: n}) for n in range(len(at["x"]))]
        )
    if kind == "where":
        test, (a, b, c, d) = rng.choice(list(TESTS)), [part() for _ in range(4)]
        text = f"where({a[0]} {test} {b[0]}, {c[0]}, {d[0]})"
        return text, lambda at: (c if sign(a[1](at) - b[1](at)) in TESTS[test] else d)[1](at)
    pattern, function = rng.choice(list((UNARY if kind == "unary" else BINARY).items()))
    parts = [part() for _ in range(pattern.count("{}"))]
    return pattern.format(*(text for text, _ in parts)), lambda at: settled(function(*(f(at) for _, f in parts)))


def value(function, at):
    try:
        return function(at)
    except (ArithmeticError, ValueError):
        return None


def points(rng, count, sizes, numbers):
    for size in itertools.islice(itertools.cycle(sizes), count):
        arrays = {name: [rng.choice(numbers) for _ in range(size)] for name in "xz"}
        yield arrays | {index: rng.randrange(size) for index in "ij"}


def lookalikes(seed, count):
    """Each claim, and whether it was seen to fail."""
    rng = random.Random(seed)
    ordinary = list(points(rng, 3, [3, 2], [Fraction(n, 7) for n in range(-20, 20) if n % 7]))
    corners = [Fraction(n, 4) for n in (-12, -8, -4, -4, -2, -1, 0, 0, 0, 0, 1, 2, 4, 4, 6, 8, 12, 18, 30)]
    awkward = list(points(rng, 200, [1, 2, 2, 3, 4], corners))
    alike = defaultdict(dict)
    while count:
        text, function = expression(rng, 3, ["i", "i", "j"])
        values = [value(function, at) for at in ordinary]
        if None in values or max(map(abs, values)) > 1e6:
            continue
        known = alike[tuple(round(float(each), 9) for each in values)]
        if known and text not in known and (len(known) < 4 or len(set(values)) > 1 or rng.random() < 0.1):
            other = rng.choice(list(known))
            pairs = ((value(function, at), value(known[other], at)) for at in awkward)
            fails = any(a is not None and b is not None and abs(a - b) > 1e-7 * (1 + abs(a)) for a, b in pairs)
            count -= 1
            yield f"{text} + 0 * x[i] * x[j] = {other}", fails
        known[text] = function
