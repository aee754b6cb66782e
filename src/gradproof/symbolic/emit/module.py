"""A formula as a standalone module, to write to a file or to run at once."""

import re
from collections.abc import Callable, Collection
from dataclasses import replace
from functools import cache, cached_property
from importlib import import_module
from importlib.resources import files
from inspect import Parameter, Signature
from typing import Any

from ...generated import MARK
from ..formula import Formula
from ..numerics.arrange import arranged
from ..numerics.picks import with_picks_inlined
from ..numerics.stabilise import stabilised
from ..reverse import Gradient, forward_mode, reverse, second_order
from .autograd import autograd_source, custom_vjp_source
from .function import Function, python_names
from .naming import names_used
from .running import with_running_reductions
from .sketch import sketch
from .spellings import Target

FUNCTIONS = {
    "forward": "The outputs.",
    "backward": "The gradient for each input, given a cotangent for each output. None if its name is not wanted.",
    "jvp": "The change of the outputs, given a tangent for each input.",
    "double_backward": "The backward of `backward`: the gradient for each cotangent, then for each input.",
}
LAYERS = {"torch": autograd_source, "jax": custom_vjp_source}
_PRAGMAS = "# ruff: noqa: E501, RET504, RUF100, SIM300\n# mypy: no-warn-return-any\n# fmt: off"
_IMPORTS = [
    {
        "contextlib": "import contextlib",
        "functools": "import functools",
        "itertools": "import itertools",
        "math": "import math",
        "numbers": "import numbers",
        "Any": "from typing import Any",
    },
    {
        "jax": "import jax",
        "jnp": "import jax.numpy as jnp",
        "np": "import numpy as np",
        "scipy": "import scipy.special",
        "torch": "import torch",
        "NDArray": "from numpy.typing import NDArray",
    },
]


class Emitter:
    """Derives each function when it is first asked for."""

    def __init__(self, formula: Formula) -> None:
        self.formula = formula
        self._functions: dict[str, Function] = {}

    @cached_property
    def _stable(self) -> Formula:
        return with_picks_inlined(stabilised(with_running_reductions(arranged(self.formula))))

    @cached_property
    def _gradient(self) -> Gradient:
        return reverse(self._stable, contain=True)

    @property
    def _input_positions(self) -> tuple[int, ...]:
        return tuple(n for n, argument in enumerate(self.formula.arguments) if argument.kind == "input")

    def function(self, name: str, target: Target) -> str:
        derive: dict[str, Callable[[], Formula]] = {
            "forward": lambda: self._stable,
            "backward": lambda: self._gradient.formula,
            "jvp": lambda: forward_mode(self._stable, self._gradient),
            "double_backward": lambda: second_order(self._gradient),
        }
        if name not in self._functions:
            selectable = [each.name for each in self.formula.inputs] * (name == "backward")
            self._functions[name] = Function(derive[name](), name, self._stable.arrays, selectable)
        return self._functions[name].source(target, FUNCTIONS[name])

    def source(self, target: Target) -> str:
        parts = [self.function(name, target) for name in FUNCTIONS]
        parts += [f"vars(backward).update(gradients_for={self._input_positions})  # the arguments that are inputs"]
        parts += [LAYERS[target](self.formula)] if target in LAYERS else []
        # The name comes from a file name, which may hold anything.
        title = re.sub(r"[^\w .-]", "_", self.formula.name)
        docstring = f'"""{MARK} from the formula {title}. Do not edit."""\n\n{_PRAGMAS}'
        return "\n\n".join([docstring, _standalone(parts, target)]) + "\n"

    def sketch(self, inputs: Collection[str]) -> str:
        """`backward` for these inputs alone, to be pasted."""
        gradient = self._gradient
        wanted = replace(gradient.formula, outputs=tuple(gradient.names[name] for name in inputs)).pruned()
        text = _standalone([sketch(Function(wanted, "backward", self._stable.arrays))], "torch")
        return re.sub(r'\n(\n| *"""[^"]*"""\n)+', "\n", text)

    def load(self, target: Target) -> dict[str, Any]:
        """The namespace of the module, in which a function is generated on its first call."""
        namespace: dict[str, Any] = {}

        def deferred(name: str) -> Callable[..., Any]:
            compiled = cache(lambda: run(self.function(name, target), target)[name])

            def function(*args: Any, **constants: Any) -> Any:
                return compiled()(*args, **constants)

            function.__name__, function.__doc__, function.__module__ = name, FUNCTIONS[name], self.formula.name
            return function

        if target in LAYERS:
            namespace = run(LAYERS[target](self.formula), target)
        namespace.update({name: deferred(name) for name in FUNCTIONS})
        names = python_names(self.formula)
        parameters = [Parameter(names[each.name], Parameter.POSITIONAL_ONLY) for each in self.formula.arguments]
        namespace["forward"].__signature__ = Signature(
            [*parameters, Parameter(names.fresh("constants"), Parameter.VAR_KEYWORD)]
        )
        namespace["backward"].gradients_for = self._input_positions
        return namespace


def run(source: str, target: Target) -> dict[str, Any]:
    """Execute generated code beside the helpers. Only validated identifiers and numbers of a formula reach it."""
    namespace = {name: value for each in _runtime(target) for name, value in vars(import_module(each)).items()}
    exec(compile("\n".join([*_imports(names_used(source)), source]), "<gradproof>", "exec"), namespace)
    return namespace


def _standalone(parts: list[str], target: Target) -> str:
    """The parts, between the imports and the helpers that they use."""
    used = set[str]().union(*map(names_used, parts))
    helpers: list[str] = []
    for name, source in reversed(_helpers(target).items()):
        if name in used:
            used |= names_used(source)
            helpers.insert(0, source)
    aliases = [source for source in helpers if "\n" not in source]
    head = "\n\n".join([*_imports(used), "\n".join(aliases)])
    return "\n\n\n".join([head, *parts, *(source for source in helpers if source not in aliases)])


def _imports(used: Collection[str]) -> list[str]:
    blocks = ["\n".join(line for name, line in block.items() if name in used) for block in _IMPORTS]
    return [block for block in blocks if block]


def _runtime(target: Target) -> list[str]:
    return [f"{__package__}.runtime.{name}" for name in ("shapes", "plans", f"for_{target}", f"{target}_axes")]


@cache
def _helpers(target: Target) -> dict[str, str]:
    """The source of each helper. One uses only those before it."""
    helpers = {}
    for module in _runtime(target):
        package, name = module.rsplit(".", 1)
        text = files(package).joinpath(f"{name}.py").read_text(encoding="utf-8")
        for block in re.split(r"\n\n+(?=\S)", text.strip()):
            if match := re.match(r"(?:@.*\n)?(?:def |class )(\w+)|(\w+) =", block):
                helpers[match[1] or match[2]] = block
    return helpers
