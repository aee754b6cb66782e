"""Random formulas, each with an evaluation that shares nothing with the engine: loops over scalar torch tensors."""

import itertools
import math
import random
from collections.abc import Callable
from dataclasses import dataclass

import torch

SENTINEL = -100


@dataclass
class Piece:
    text: str
    value: Callable
    """Takes a dict of arrays, sizes and index values; returns a 0-d tensor."""


def scalar(number):
    return torch.tensor(float(number), dtype=torch.float64)


UNARY = {
    "-({})": lambda a: -a,
    "({})^2": lambda a: a**2,
    "tanh({})^3": lambda a: a.tanh() ** 3,
    "exp(sin({}))": lambda a: a.sin().exp(),
    "exp(tanh({}))": lambda a: a.tanh().exp(),
    "log(1 + ({})^2)": lambda a: (1 + a**2).log(),
    "log(1 + exp({}))": lambda a: torch.logaddexp(a, scalar(0)),
    "1 / (2 + exp(cos({})))": lambda a: 1 / (2 + a.cos().exp()),
    "log(sigmoid({}))": torch.nn.functional.logsigmoid,
    "sqrt(c + ({})^2)": lambda a: (0.5 + a**2).sqrt(),
    "(2 + cos({}))^(-3/2)": lambda a: (2 + a.cos()) ** -1.5,
    "(2 + sin({}))^c": lambda a: (2 + a.sin()) ** 0.5,
    "sigmoid({})": torch.sigmoid,
    "erf({})": torch.erf,
    "abs({} + 0.0123)": lambda a: (a + 0.0123).abs(),
    "sign({} + 0.0123)": lambda a: (a + 0.0123).sign(),
    "floor({} + 0.0123)": lambda a: (a + 0.0123).floor(),
    "round({} + 0.0123)": lambda a: (a + 0.0123).round(),
    "clip({}, -0.61, 0.83)": lambda a: a.clamp(-0.61, 0.83),
    "stop({})": lambda a: a.detach(),
    "({}) / 3": lambda a: a / 3,
}
BINARY = [
    ("({} + {})", lambda a, b: a + b),
    ("({} - ({}))", lambda a, b: a - b),
    *[("({}) * ({})", lambda a, b: a * b)] * 4,
    ("({}) / (1 + ({})^2)", lambda a, b: a / (1 + b**2)),
    ("max({}, {} + 0.0123)", lambda a, b: torch.maximum(a, b + 0.0123)),
    ("min({}, {} + 0.0123)", lambda a, b: torch.minimum(a, b + 0.0123)),
    ("(2 + sin({}))^tanh({})", lambda a, b: (2 + a.sin()) ** b.tanh()),
    ("surrogate({}, {})", lambda a, b: a.detach() + (b - b.detach())),
]
REDUCTIONS = {"sum": torch.sum, "mean": torch.mean, "amax": torch.amax, "amin": torch.amin}


class RandomFormula:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.sizes = {name: self.random.randint(1, 3) for name in "ABC"}
        self.inputs = {"x": ("A", "B"), "w": self.shape(), "z": ("C", *self.shape(1)), "s": ()}
        self.arrays = dict(self.inputs)
        self.definitions = []
        for name in "fgh"[: self.random.randint(1, 3)]:
            shape = self.shape(3)
            scope = dict(zip(self.random.sample("ijkl", len(shape)), shape, strict=True))
            self.definitions.append((name, scope, self.expression(scope, self.random.randint(2, 4))))
            self.arrays[name] = shape
        self.outputs = [name for name, *_ in self.definitions[:-1] if self.random.random() < 0.3] + [name]

    @property
    def text(self):
        declared = ", ".join(entry(name, shape) for name, shape in self.inputs.items())
        lines = [f"input {declared}", "index t[A] in B", f"index u[B] in C or {SENTINEL}", "const c = 0.5"]
        for name, scope, body in self.definitions:
            head = entry(name, [f"{index} in {size}" for index, size in scope.items()])
            lines.append(f"{'output ' * (name in self.outputs)}{head} = {body.text}")
        return "\n".join(lines)

    def arguments(self, generator):
        def lengths(shape):
            return [self.sizes[size] for size in shape]

        floats = [torch.randn(lengths(each), dtype=torch.float64, generator=generator) for each in self.inputs.values()]
        t = torch.randint(self.sizes["B"], lengths("A"), generator=generator)
        u = torch.randint(-1, self.sizes["C"], lengths("B"), generator=generator)
        return [*floats, t, torch.where(u < 0, SENTINEL, u)]

    def evaluate(self, *arguments):
        known = {**self.sizes, **dict(zip([*self.inputs, "t", "u"], arguments, strict=True))}
        for name, scope, body in self.definitions:
            known[name] = tabulate(body, scope, known)
        return tuple(known[name] for name in self.outputs)

    def shape(self, most=2):
        return tuple(self.random.choices("ABC", k=self.random.randint(0, most)))

    def expression(self, scope, depth):
        roll = self.random.random()
        if depth == 0 or roll < 0.08:
            return self.leaf(scope)
        if roll < 0.3:
            text, function = self.random.choice(list(UNARY.items()))
            return combined(text, function, self.expression(scope, depth - 1))
        if roll < 0.62 or len(scope) > 3:
            return combined(*self.random.choice(BINARY), *(self.expression(scope, depth - 1) for _ in "ab"))
        return self.reduction(scope, depth) if roll < 0.88 else self.branch(scope, depth)

    def reduction(self, scope, depth):
        # The names may shadow those in scope.
        bound = {index: self.random.choice("ABC") for index in self.random.sample("ijklmn", self.random.randint(1, 2))}
        body = self.expression(scope | bound, depth - 1)
        binders = ", ".join(f"{index} in {size}" for index, size in bound.items())
        kind = self.random.choice(["sum", "sum", "sum", "logsumexp", *REDUCTIONS])
        if kind == "logsumexp":
            text = f"log(sum({binders}, exp({body.text})))"
            return Piece(text, lambda known: tabulate(body, bound, known).flatten().logsumexp(0))
        return Piece(f"{kind}({binders}, {body.text})", lambda known: REDUCTIONS[kind](tabulate(body, bound, known)))

    def branch(self, scope, depth):
        taken = self.expression(scope, depth - 1)
        otherwise = self.random.choice([Piece("0", lambda _: scalar(0)), self.expression(scope, depth - 1)])
        leaf, index = self.leaf(scope), self.random.choice([*scope, None])
        tests = [(f"{leaf.text} > 0.0123", lambda known: leaf.value(known) > 0.0123, leaf, "sqrt({})", torch.sqrt)]
        if index:
            other = self.random.choice(list(scope))
            shifted = self.entry({**scope, "@": scope[index]}, prefer="@")
            earlier = Piece(
                shifted.text.replace("@", f"({index} - 1)"), lambda k: shifted.value({**k, "@": k[index] - 1})
            )
            tests += [(f"{index} <= {other}", lambda known: known[index] <= known[other], leaf, "{}", lambda a: a)]
            tests += [(f"{index} >= 1", lambda known: known[index] >= 1, earlier, "{}", lambda a: a)]
        if index and scope[index] == "B":
            picked = self.entry({**scope, "@": "C"}, prefer="@")
            read = Piece(picked.text.replace("@", f"u[{index}]"), lambda k: picked.value({**k, "@": k["u"][k[index]]}))
            tests += [(f"u[{index}] != {SENTINEL}", lambda k: k["u"][k[index]] != SENTINEL, read, "{}", lambda a: a)]
        text, test, guarded, *function = self.random.choice(tests)
        taken = combined("({}) * ({})", torch.mul, taken, combined(*function, guarded))
        return Piece(
            f"where({text}, {taken.text}, {otherwise.text})", lambda k: (taken if test(k) else otherwise).value(k)
        )

    def leaf(self, scope):
        roll = self.random.random()
        if roll < 0.85 or not scope:
            return self.entry(scope)
        a, b = self.random.choices(list(scope), k=2)
        choices = [
            Piece(f"delta({a}, {b})", lambda known: scalar(known[a] == known[b])),
            Piece(f"({a} + 1) / {scope[b]}", lambda known: scalar((known[a] + 1) / known[scope[b]])),
            Piece("pi", lambda _: scalar(math.pi)),
        ]
        if scope[b] == "A":
            choices += [Piece(f"delta({a}, t[{b}])", lambda known: scalar(known[a] == known["t"][known[b]]))] * 3
        return self.random.choice(choices)

    def entry(self, scope, prefer=None):
        names = list(self.arrays)
        name = self.random.choice(names + names[4:] * 3 + ["x"])
        subscripts = [self.subscript(size, scope, prefer) for size in self.arrays[name]]
        text = entry(name, [subscript.text for subscript in subscripts])
        return Piece(text, lambda known: known[name][tuple(int(each.value(known)) for each in subscripts)])

    def subscript(self, size, scope, prefer):
        if prefer and scope[prefer] == size:
            return Piece(prefer, lambda known: known[prefer])
        choices = [Piece("0", lambda _: 0)]
        for index, over in scope.items():
            if index != prefer and over == size:
                choices += [Piece(index, lambda known, i=index: known[i])] * 12
                choices += [Piece(f"{size} - 1 - {index}", lambda known, i=index: known[size] - 1 - known[i])]
                choices += [Piece(f"floor({index} / 2)", lambda known, i=index: known[i] // 2)]
            if index != prefer and (over, size) == ("A", "B"):
                choices += [Piece(f"t[{index}]", lambda known, i=index: known["t"][known[i]])] * 3
        return self.random.choice(choices)


def entry(name, subscripts):
    return f"{name}[{', '.join(subscripts)}]" if subscripts else name


def combined(text, function, *parts):
    return Piece(text.format(*(part.text for part in parts)), lambda k: function(*(part.value(k) for part in parts)))


def tabulate(body, scope, known):
    lengths = [known[size] for size in scope.values()]
    points = itertools.product(*map(range, lengths))
    return torch.stack([body.value({**known, **dict(zip(scope, point, strict=True))}) for point in points]).view(
        lengths
    )
