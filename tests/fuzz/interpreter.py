"""The formula language by plain loops. It shares nothing with the engine: Python's own parser reads the text."""

import ast
import contextlib
import itertools
import math
import operator
import re
from fractions import Fraction
from functools import reduce

from tests.fuzz.functions import PI, SMOOTH, as_factorised, atan2, cofactor, determinant, exp, log, log_gamma
from tests.fuzz.numbers import ONE, ZERO, Dual, Number, Undefined, Unwieldy, total

ARITHMETIC = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv}
SIGNS = {ast.Lt: [-1], ast.LtE: [-1, 0], ast.Gt: [1], ast.GtE: [0, 1], ast.Eq: [0], ast.NotEq: [-1, 1]}
REDUCTIONS = ("sum", "mean", "amax", "amin", "prod")
BINDERS = (*REDUCTIONS, "logdet", "inv", "det")
GAMMA_ORDERS = {"lgamma": 0, "digamma": 1}


def read(text):
    """`...` is the index `batch`, or its size `Batch`."""
    text = text.strip().replace("^", "**").replace("in ...", "in Batch").replace("...", "batch")
    return ast.parse(text, mode="eval").body


def constant(value):
    return Dual(Number(value))


def primal(gradient):
    """A closed form may name `dy_total`, the whole gradient of an output."""
    return gradient.removeprefix("d").removesuffix("_total")


def items(node):
    """The parts of a list, without the brackets of split axes."""
    return [part for each in node.elts for part in items(each)] if isinstance(node, ast.Tuple) else [node]


def name_and_subscripts(node):
    return (node.value.id, items(node.slice)) if isinstance(node, ast.Subscript) else (node.id, [])


def name_and_range(binder):
    """`i in N` or a bare `i`. Anything else has no name."""
    if isinstance(binder, ast.Compare) and isinstance(binder.ops[0], ast.In):
        return binder.left.id, binder.comparators[0]
    return getattr(binder, "id", None), None


def called(node):
    return node.func.id if isinstance(node, ast.Call) else None


def unbound(name, node):
    """In reading order, the nodes in which `name` is not bound anew."""
    if called(node) not in BINDERS or name not in [name_and_range(each)[0] for each in node.args[:-1]]:
        yield node
        for child in ast.iter_child_nodes(node):
            yield from unbound(name, child)


class Formula:
    def __init__(self, text):
        self.kinds, self.shapes, self.choices, self.constants, self.definitions = {}, {}, {}, {}, {}
        self.outputs, waiting = [], {}
        for line in re.split(r"\n(?![\s)])", re.sub(r"\n\s*\n", "\n", re.sub("#.*", "", text)).strip()):
            word, _, rest = line.partition(" ")
            if word in ("input", "data", "noise", "index"):
                self.declare(word, read(rest.replace("...", "Batch")))
            elif word == "const":
                self.constants |= {name: read(value) for name, value in re.findall(r"(\w+) = ([^,]+)", rest)}
            elif word not in ("assume", "claim"):
                head, body = map(read, re.sub(r"^(output|let) +(?=\w)", "", line).split("=", 1))
                name, binders = name_and_subscripts(head)
                waiting[name] = binders, body
                self.outputs += [name] * (word == "output")
        while waiting:
            self.define(waiting)
        self.inputs = [name for name, kind in self.kinds.items() if kind == "input"]

    def define(self, waiting):
        """Takes out the first whose ranges can be told. In a recurrence, they may follow from a later definition."""
        for name, (binders, body) in waiting.items():
            with contextlib.suppress(LookupError):
                ranges = self.ranges(binders, body, {})
                self.definitions[name], self.shapes[name] = (ranges, body), list(ranges.values())
                return waiting.pop(name)
        raise LookupError(f"an index of {', '.join(waiting)} has no size")

    def declare(self, kind, node):
        for each in items(node):
            each, *sentinel = each.values if isinstance(each, ast.BoolOp) else [each]
            name, self.shapes[name] = name_and_subscripts(each.left if kind == "index" else each)
            self.kinds[name] = kind
            if kind == "index":
                self.choices[name] = each.comparators[0], [ast.literal_eval(value) for value in sentinel]

    def shape(self, name):
        return self.shapes[name if name in self.shapes else primal(name)]

    def ranges(self, binders, body, outer):
        """The size of each index: as stated, or that of its first axis, or that of what it is compared with."""
        found = {name: stated or self.axis_of(name, body) for name, stated in map(name_and_range, binders)}
        return {name: size or self.partner_of(name, body, outer | found) for name, size in found.items()}

    def axis_of(self, index, body):
        if index == "batch":
            return read("Batch")
        for node in unbound(index, body):
            if isinstance(node, ast.Subscript):
                for subscript, size in zip(items(node.slice), self.axes(node.value), strict=False):
                    if name_and_range(subscript)[0] == index:
                        return name_and_range(subscript)[1] or size
        return None

    def axes(self, array):
        """The sizes of what is subscripted, as far as they are known yet."""
        if called(array) == "inv":
            return self.ranges(array.args[:-1], array.args[-1], {}).values()
        return self.shape(array.id) if {array.id, primal(array.id)} & self.shapes.keys() else []

    def partner_of(self, index, body, ranges):
        for node in unbound(index, body):
            sides = [node.left, *node.comparators] if isinstance(node, ast.Compare) else []
            sides = node.args if called(node) == "delta" else sides
            if index in [name_and_range(side)[0] for side in sides]:
                for side in sides:
                    name, stated = name_and_range(side)
                    if isinstance(side, ast.Subscript) and getattr(side.value, "id", None) in self.choices:
                        return self.choices[side.value.id][0]
                    if size := stated or ranges.get(name):
                        return size
        raise LookupError(f"index {index} has no size")


class Run:
    """A formula at one point. `arrays` maps each argument and cotangent to a dict from subscripts to duals."""

    def __init__(self, formula, sizes, arrays, *, off_axis=None, nudged=None):
        self.formula, self.sizes, self.arrays = formula, sizes, arrays
        self.off_axis = off_axis
        """What a read off the axis gives, outside tests. With None it is undefined."""
        self.nudged = nudged
        """The entry that moves by da."""
        self.known = {}
        """Each entry, with whether it read something off its axis."""
        self.strayed = False
        """Whether something was read off its axis."""
        self.is_smooth = True
        """False once a root was taken at zero, where its slope is infinite."""
        self.margin = math.inf
        """The closest that a test came to going the other way, in units of roundoff."""
        self.smallest = self.largest = self.steepest = 1.0

    def whole(self, node, at):
        value = self.value(node, at).value.value
        assert value.denominator == 1, ast.unparse(node)
        return int(value)

    def lengths(self, name):
        return [self.whole(size, {}) for size in self.formula.shape(name)]

    def places(self, name):
        return list(itertools.product(*map(range, self.lengths(name))))

    def every(self, ranges, at):
        """`at` with the indices set to each of their values. A size below zero has none."""
        for values in itertools.product(*(range(self.whole(size, {})) for size in ranges.values())):
            yield at | dict(zip(ranges, values, strict=True))

    def entry(self, name, place):
        if (name, place) not in self.known:
            if not all(0 <= n < length for n, length in zip(place, self.lengths(name), strict=True)):
                return self.stray(name, place)
            strayed, self.strayed = self.strayed, False
            if name in self.arrays:
                value = self.arrays[name][place]
            elif name in self.formula.definitions:
                ranges, body = self.formula.definitions[name]
                value = self.value(body, dict(zip(ranges, place, strict=True)))
            else:
                value = self.slope(Run.loss, primal(name), place)
            self.known[name, place] = value + Dual(ZERO, ONE) if (name, place) == self.nudged else value, self.strayed
            self.strayed = strayed
        value, strayed = self.known[name, place]
        self.strayed |= strayed
        return value

    def stray(self, name, place):
        if self.off_axis is None:
            raise Undefined(f"{name}{list(place)} is off its axis")
        self.strayed = True
        return constant(self.off_axis)

    def loss(self):
        outputs = [(name, place) for name in self.formula.outputs for place in self.places(name)]
        return sum((self.entry(name, at) * self.arrays[f"d{name}"][at] for name, at in outputs), constant(0))

    def slope(self, of, name, place):
        """The derivative of `of(run)` in one entry."""
        moved = Run(self.formula, self.sizes, self.arrays, nudged=(name, place))
        moved.entry(name, place)
        slope = of(moved).a
        self.margin = min(self.margin, moved.margin)
        if not moved.is_smooth:
            raise Undefined("an infinite slope")
        return Dual(slope)

    def value(self, node, at):
        return self.noted(self.evaluated(node, at))

    def noted(self, result):
        if size := result.value.size:
            self.smallest, self.largest = min(self.smallest, size), max(self.largest, size)
        self.steepest = max(self.steepest, result.a.size, result.b.size, result.ab.size)
        return result

    def evaluated(self, node, at):
        match node:
            case ast.Constant(number):
                return constant(Fraction(str(number)))
            case ast.Compare(ast.Name(name), [ast.In()]) | ast.Name(name) if name in at:
                return constant(at[name])
            case ast.Name(name) if name in self.sizes:
                return constant(self.sizes[name])
            case ast.Name(name) if name in self.formula.constants:
                default = self.value(self.formula.constants[name], {}).value
                return Dual(Number(default.value, default.stray))
            case ast.Name("pi"):
                return Dual(PI)
            case ast.Subscript(ast.Call(ast.Name("inv"), [*binders, body]), ast.Tuple(subscripts)):
                place = [self.whole(each, at) for each in subscripts]
                return self.inverse(self.matrix(binders, body, at), *place)
            case ast.Call(ast.Name("logdet"), [*binders, body]):
                return self.logdet(self.matrix(binders, body, at))
            case ast.Call(ast.Name("det"), [*binders, body]):  # in what a proof assumes
                return determinant(self.matrix(binders, body, at))
            case ast.Name() | ast.Subscript():
                name, subscripts = name_and_subscripts(node)
                return self.entry(name, tuple(self.whole(each, at) for each in subscripts))
            case ast.UnaryOp(sign, operand):
                return -self.value(operand, at) if isinstance(sign, ast.USub) else self.value(operand, at)
            case ast.BinOp(base, ast.Pow(), exponent):
                return self.power(self.value(base, at), self.value(exponent, at))
            case ast.BinOp(left, operation, right):
                left, right = self.value(left, at), self.value(right, at)
                if isinstance(operation, ast.Div):
                    self.sign(right)
                return ARITHMETIC[type(operation)](left, right)
            case ast.Call(ast.Name(name), [*binders, body]) if name in REDUCTIONS:
                places = self.every(self.formula.ranges(binders, body, {}), at)
                return self.reduced(name, [self.value(body, each) for each in places])
            case ast.Call(ast.Name("where"), [test, taken, otherwise]):
                return self.value(taken if self.holds(test, at) else otherwise, at)
            case ast.Call(ast.Name("delta"), [left, right]):
                return constant(self.holds(ast.Compare(left, [ast.Eq()], [right]), at))
            case ast.Call(ast.Name("diff"), [expression, target]):
                name, subscripts = name_and_subscripts(target)
                place = tuple(self.whole(each, at) for each in subscripts)
                return self.slope(lambda run: run.value(expression, at), name, place)
            case ast.Call(ast.Name(name), arguments):
                return self.function(name, *(self.value(each, at) for each in arguments))
        raise NotImplementedError(ast.unparse(node))

    def matrix(self, binders, body, at):
        row, column = ({name: size} for name, size in self.formula.ranges(binders, body, {}).items())
        return as_factorised([[self.value(body, q) for q in self.every(column, p)] for p in self.every(row, at)])

    def logdet(self, rows):
        result = log(self.function("abs", determinant(rows)))
        if size := max((entry.value.size for row in rows for entry in row), default=0):
            # Its second derivative is a product of two entries of the inverse.
            self.steepest = max(self.steepest, size**2, size**-2)
        return result

    def inverse(self, rows, i, j):
        if not (0 <= i < len(rows) and 0 <= j < len(rows)):
            return self.stray("inv", (i, j))
        self.sign(whole := determinant(rows))
        return cofactor(rows, j, i) / whole

    def holds(self, test, at):
        if isinstance(test, ast.BoolOp):
            return (all if isinstance(test.op, ast.And) else any)(self.holds(each, at) for each in test.values)
        strayed, self.strayed = self.strayed, False
        sides = [self.value(side, at) for side in (test.left, *test.comparators)]
        if self.strayed or (strayed and not all(side.value.error is None for side in sides)):
            raise Undefined("a test of what may be off its axis")
        self.strayed = strayed
        pairs = zip(sides, test.ops, sides[1:], strict=False)
        return all(self.sign(left - right) in SIGNS[type(operation)] for left, operation, right in pairs)

    def sign(self, dual):
        number = dual.value
        if number.error:
            self.margin = min(self.margin, number.size / number.error)
        return (number.value > 0) - (number.value < 0)

    def reduced(self, name, values):
        if name == "sum":
            return total(values)
        if name == "prod":
            return self.product(values)
        if not values:
            raise Undefined(f"{name} of nothing")
        if name == "mean":
            return total(values) / constant(len(values))
        best = (max if name == "amax" else min)(values, key=lambda each: each.value.value)
        ties = [each for each in values if each is best or self.sign(each - best) == 0]
        return self.reduced("mean", ties).with_value(best.value)

    def product(self, factors):
        """They have no order, so the large ones may meet first, or the small ones."""
        sizes = [each.value for each in factors if each.value.size]
        for group in [each for each in sizes if each.size > 1], [each for each in sizes if each.size < 1]:
            self.noted(Dual(math.prod(group, start=ONE)))
        return math.prod(factors, start=constant(1))

    def power(self, base, exponent):
        times = exponent.value.value
        if exponent.is_constant and times.denominator == 1 and not exponent.value.error:
            if abs(times) > 100:
                raise Unwieldy
            product = reduce(operator.mul, [base] * abs(int(times)), constant(1))
            return product if times >= 0 else constant(self.sign(product) ** 2) / product
        if self.sign(base) == 0 and times > 0:
            self.is_smooth = False
            return constant(0)
        return exp(exponent * log(base))

    def floor(self, u):
        below = constant(math.floor(u.value.value))
        self.sign(u - below), self.sign(u - below - constant(1))
        return Dual(Number(below.value.value, None if u.value.error is None else below.value.stray))

    def gamma(self, order, u):
        if self.sign(gap := u - constant(min(round(u.value.value), 0))) == 0:
            raise Undefined("a pole of gamma")
        # Its second derivative is another polygamma, which floats must hold too.
        self.steepest = max(self.steepest, gap.value.size ** -(order + 2))
        return log_gamma(order, u)

    def function(self, name, u, *others):
        match name, others:
            case "stop", ():
                return Dual(u.value)
            case "surrogate", (stand_in,):
                return stand_in.with_value(u.value)
            case "sign", ():
                return constant(self.sign(u))
            case "abs", ():
                return u * constant(self.sign(u))
            case "floor", ():
                return self.floor(u)
            case "round", ():
                step = self.floor(u + constant(Fraction(1, 2)))
                return step + constant(round(u.value.value) - step.value.value)
            case "max" | "min", (other,):
                return self.reduced(f"a{name}", [u, Dual(other.value, other.a, other.b, other.ab)])
            case "clip", (low, high):
                raised = low if self.sign(u - low) < 0 else u
                return high if self.sign(raised - high) > 0 else raised
            case "atan2", (x,):
                if self.sign(x) <= 0 and self.sign(u) == 0:
                    raise Undefined("the angle depends on the sign of a zero")
                self.noted(Dual(u.value * u.value + x.value * x.value))
                return atan2(u, x)
            case "polygamma", (x,):
                return self.gamma(int(u.value.value) + 1, x)
            case "lgamma" | "digamma", ():
                return self.gamma(GAMMA_ORDERS[name], u)
            case "log1p", () if self.sign(u + constant(1)) <= 0:
                raise Undefined("the logarithm of a number that is not positive")
            case "asin" | "acos", () if (side := self.sign(u * u - constant(1))) >= 0:
                if side:
                    raise Undefined("no angle has this sine")
                self.is_smooth, angle = False, Dual(PI) * u / constant(2)
                return angle if name == "asin" else Dual(PI) / constant(2) - angle
        if name in ("sqrt", "log") and self.sign(u) == 0:
            self.is_smooth, u = False, Dual(u.value)
        return SMOOTH[name](u)

    def free_indices(self, node):
        """In a claim, each subscript that nothing binds, with its range."""
        lists = [items(each.slice) for each in ast.walk(node) if isinstance(each, ast.Subscript)]
        lists += [each.args for each in ast.walk(node) if called(each) == "delta"]
        named = {name_and_range(each)[0]: each for each in itertools.chain(*lists)}
        taken = {None, *self.sizes, *self.formula.constants, *self.formula.choices}
        free = [name for name in named if name not in taken]
        free = [name for name in free if any(getattr(each, "id", None) == name for each in unbound(name, node))]
        return self.formula.ranges(map(ast.Name, free), node, {})
