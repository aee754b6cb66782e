"""Hypothesis strategies for formulas along an axis J: recurrences, prefixes and windows."""

from hypothesis import strategies as st

from tests.fuzz.formulas import Writer, entry, picker

# In a step, F is the state at an earlier step, and `j` is the index of the state, if it has one.
STEPS = [
    *["L * F + L", "F + E", "F * L", "tanh(L * F + L)", "F / 2 + F * L", "sigmoid(F) * L + F", "F * F / 4 - L"],
    *["max(F, L)", "where(T, F, L)", "where(F > 0, F * L, L)", "log(exp(F) + exp(L))", "L / (1 + F^2)", "F + I * L"],
    *["stop(F) * L + F", "surrogate(sign(F), F) + L", "where(L > 0, sqrt(1 + F^2), 0) + L", "c * F + (1 - c) * L"],
    *["sum(@, F * L) + L", "amax(@, F + L)", "F - mean(@, F) + L", "prod(@, F) + L", "where(T, F * sqrt(L), F)"],
    *["sum(@, exp(F) * L) / sum(@, exp(F))", "clip(F + L, -1, 1)"],
]
MIXING_STEPS = ["tanh(sum(k in M, A[j, k] * {k}) + L)", "{j} + L * (L - sum(k in M, {k} * z[k]))"]
# Tests that step i has one `by` steps before it, on an axis of `size`; then tests that it has none.
STARTS = {
    "-": (["i >= {by}", "i - {by} >= 0", "i + 1 > {by}", "0 <= i - {by} < {size}", "i > {by}"], ["i < {by}"]),
    "+": (["i < {size} - {by}", "i + {by} < {size}", "i + {by} <= {size} - 1"], ["i + {by} >= {size}"]),
}
# Over `k in J`, under a test `{0}` of k against i. `{1}` has k but not i, and `{2}` has i but not k.
PREFIXES = [
    *["sum(k in J, where({0}, {1}, 0))"] * 3,
    *["sum(k in J, where({0}, {1} * {2}, 0))", "sum(k in J, where({0}, {1}, {2}))", "mean(k in J, where({0}, 0, {1}))"],
    *[
        "sum(k in J, where({0}, 1, 0) * {1})",
        "sum(k in J, where({0}, {1} + {2}, 0))",
        "amax(k in J, where({0}, {1}, -9))",
    ],
    *["prod(k in J, where({0}, {1}, 1))", "exp(-sum(k in J, where({0}, {1}, 0))) * {2}"],
    *["log(sum(k in J, where({0}, exp({1}), 0)))", "sum(k in J, where({0}, exp({1} - {2}) * p[k], 0))"],
    *["sum(k in J, where({0}, sqrt({1}), 0))", "sum(k in J, where({0}, c^(i - k) * {1}, 0))"],
    *["sum(k in J, where({0} and p[k] > 0, {1}, 0))", "sum(k in J, l in M, where({0}, q[k, l] * z[l] * {2}, 0))"],
    *["sum(k in J, where({0}, {2}, 0))", "sum(k in J, where({0}, {1} / {2}, 0))", "prod(k in J, where({0}, 1, {1}))"],
    "sum(k in J, l in J, where({0} and l <= k, p[l] * {1}, 0))",
]
BOUNDS = [
    *["k <= i", "k < i", "k >= i", "k > i", "i >= k", "i - k > 0", "k <= i - 2", "k <= i + 1", "k + i < J", "k != i"],
    *["i - 2 <= k <= i", "k <= i and k > i - 3", "k <= 2 * i", "2 * k <= i", "k < i - P", "k < i or k > i + 1"],
    *["1 <= k <= i", "i < k < J - 1", "i - M < k <= i", "i - P <= k <= i + P", "2 * i <= k < 2 * i + 2", "k > 1"],
    *["k <= floor(i / 2)", "abs(k - i) <= 1", "i + 1 < k < i + M - 1", "k + i > J - 3 and k + i <= J", "k <= i - J"],
]
# `{0}` binds the offsets. `{1}` and `{2}` open and close the test for the padding, `{3}` is read, and `{4}` weighs it.
WINDOWS = [
    *["sum({0}, {1}{3} * {4}{2})", "sum({0}, {4} * {1}{3}{2})", "sum({0}, {1}{4} * {3}{2}) + s"] * 2,
    *["mean({0}, {1}{3}{2})", "amax({0}, {1}{3}{2})", "amin({0}, {1}{3}{2} + {4})", "sum({0}, {1}({3} - {4})^2{2})"],
    *["log(sum({0}, {1}exp({3}){2}))", "prod({0}, 1 + {1}{3}{2})", "sum({0}, {1}sqrt({3}) * {4}{2})"],
]


class SequenceWriter(Writer):
    def __init__(self, pick):
        super().__init__(pick)
        self.shapes = {"s": [], "z": ["M"], "p": ["J"], "q": ["J", "M"]}
        self.ranges = [*"MMMM2J"]
        self.members = {}
        """The scope of each definition on the circle that is being written."""

    def formula(self, kind):
        lines = [f"# {kind}", *getattr(self, kind)("fgn")]
        if self.pick([False] * 4 + [True]):
            lines += self.recurrence("h")
        if self.pick([True, False]) or "output" not in lines[-1]:
            lines.append(self.reader())
        return self.declared(lines)

    def defined(self, name, scope, body):
        self.shapes[name] = list(scope.values())
        head = entry(name, [f"{index} in {size}" for index, size in scope.items()])
        return f"{self.pick(['output ', ''])}{head} = {body}"

    def reader(self):
        """Of all steps of the last definition, of one end, or of their sum."""
        name, sizes = [*self.shapes.items()][-1]
        scope = dict(zip("ijl", sizes, strict=False))
        binders = ", ".join(f"{index} in {size}" for index, size in scope.items())
        whole, end = entry(name, list(scope)), entry(name, [self.pick([f"{size} - 1", "0"]) for size in sizes])
        options = [f"[{binders}] = {whole} * {self.expression(scope, 0)}", f" = {end}", f" = sum({binders}, {whole}^2)"]
        return f"output out{self.pick([*options, f'[{binders}] = {self.expression(scope, 1)}'])}"

    def recurrence(self, names):
        self.sign, size = self.pick("--+"), self.pick([*"JJJJJ", "J + 1", "J - 1"])
        scopes = [{"i": size}, {"i": size, "j": "M"}, {"j": "M", "i": size}]
        self.members = {name: self.pick(scopes) for name in names[: self.pick([1, 1, 1, 2, 2, 3])]}
        bodies = {}
        for name, scope in self.members.items():
            self.complete, self.unread = list(bodies), [other for other in self.members if other != name]
            step = self.pick(STEPS + MIXING_STEPS * 3 * ("j" in scope))
            body = self.filled(step, scope, 1)
            if "{" in step:
                body = body.format(j=self.special(scope), k=self.special({"i": size, "k": "M"}))
            bodies[name] = body
        return [self.defined(name, scope, bodies[name]) for name, scope in self.members.items()]

    def special(self, scope):
        """A member at an earlier step, with its start. One that is complete may be read at this step."""
        name = self.unread.pop() if self.unread else self.pick(list(self.members))
        by = self.pick([0, 0, 1] if name in self.complete else [1, 1, 1, 2])
        size, others = self.members[name]["i"], {index: over for index, over in scope.items() if index != "i"}
        start = self.pick(["0", "1", self.expression(others, 0), self.expression(scope, 0)])
        step = f"i {self.sign} {by}" if by else "i"
        read = self.guarded(
            entry(name, [step if each == "i" else self.subscript("M", others) for each in self.members[name]])
        )
        if not by:
            return read
        is_start = self.pick([False, False, True])
        test = self.pick(STARTS[self.sign][is_start]).format(by=by, size=size)
        return f"where({test}, {start}, {read})" if is_start else f"where({test}, {read}, {start})"

    def prefix(self, names):
        size = self.pick([*"JJJJM", "J + 1", "J - 1"])
        scope = self.pick([{"i": size}, {"i": size, "j": "M"}, {"j": "M", "i": size}])
        inner = {index: over for index, over in scope.items() if index != "i"} | {"k": "J"}
        parts = self.expression(inner, self.pick([0, 0, 1])), self.expression(scope, 0)
        return [self.defined(names[0], scope, self.pick(PREFIXES).format(self.pick(BOUNDS), *parts))]

    def window(self, names):
        """Along J, or along J and N, with or without channels."""
        is_plane, has_channels = self.pick([(False, False), (False, True), (True, False)])
        width = self.pick("23" if has_channels else "MM23")
        axes = [self.axis(*each, width) for each in [("i", "k", "J"), ("j", "l", "N")][: 1 + is_plane]]
        counts, places, tests = zip(*axes, strict=True)
        scope, binders = dict(zip("ij", counts, strict=False)), [f"{index} in {width}" for index in "kl"[: len(axes)]]
        tap = self.pick(["k", "k", f"{width} - 1 - k"])
        if is_plane:
            read, weight = entry("y", places), f"A[{tap}, l]" if width == "M" else "s"
        elif has_channels:
            is_mixed = self.pick([True, False])
            scope, binders = scope | {"j": "M"}, binders + ["l in M"] * is_mixed
            read, weight = (f"q[{places[0]}, l]", "(A[j, l] + k)") if is_mixed else (f"q[{places[0]}, j]", "z[j]")
        else:
            read, weight = entry("p", places), f"z[{tap}]" if width == "M" else "(s + k)"
        tests = [test for test in tests if test]
        nested = "".join(f"where({test}, " for test in tests), ", 0)" * len(tests)
        joined = f"where({' and '.join(tests)}, ", f", {self.pick(['0', '0', '-3'])})"
        guard = self.pick([nested, joined]) if tests else ("", "")
        return [self.defined(names[0], scope, self.pick(WINDOWS).format(", ".join(binders), *guard, read, weight))]

    def axis(self, position, offset, size, width):
        """How many windows there are, where one reads, and the test that this is not padding."""
        stride, dilation, padding = self.pick("1123S"), self.pick("1112D"), self.pick("0012P")
        if self.pick([False] * 5 + [True]):
            place = f"{position} - {dilation} * {offset}"
            return size, place, f"{place} >= 0"
        place = f"{stride} * {position} + {dilation} * {offset} - {padding}"
        count = f"floor(({size} + 2 * {padding} - {dilation} * ({width} - 1) - 1) / {stride}) + 1"
        return count, place, "" if padding == "0" else f"0 <= {place} < {size}"


@st.composite
def sequences(draw, kinds=("recurrence", "recurrence", "prefix", "window")):
    return SequenceWriter(picker(draw)).formula(draw(st.sampled_from(kinds)))
