"""`gradproof explore` and `gradproof prove`, and the options that say how to call a layer."""

import ast
import re
import shlex
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import reduce
from typing import Any

import click

import gradproof

from ..errors import GradientError, Inconclusive, UsageError
from ..targets import TARGET, load
from .status import Status

STATUSES = {"pass": Status.HOLDS, "fail": Status.WRONG, "inconclusive": Status.UNSURE}
SIZES = re.compile(r"(\d{1,12})-(\d{1,12})|\d{1,12}(,\d{1,12})*")
CALL_OPTIONS = [
    click.option("--shapes", help='The shapes of the floating arguments, such as "N H, H".'),
    click.option("--inputs", metavar="FILE_OR_MODULE:NAME", help="A function from sizes to arguments."),
    click.option(
        "--size", "sizes", multiple=True, metavar="NAME=SIZES", help="Allowed sizes: N=64, N=32,64 or N=2-64."
    ),
    click.option("--kwarg", "kwargs", multiple=True, metavar="NAME=VALUE", help="A keyword argument for the layer."),
    click.option("--wrt", multiple=True, metavar="NAME", help="Check only these gradients."),
]
SEARCH_OPTIONS = [
    click.argument("target", metavar="FILE_OR_MODULE:LAYER"),
    *CALL_OPTIONS,
    click.option("--against", help="A catalogue name, a .grad file, or FILE_OR_MODULE:NAME of a plain version."),
    click.option("--dtype", "dtypes", multiple=True, help="Default: the widest that the layer takes."),
    click.option("--device", "devices", multiple=True, help="Default: cpu, or where a module's parameters are."),
    click.option("--order", type=click.IntRange(1, 2), default=1, help="2 also checks the double backward."),
    click.option("--jvp", is_flag=True, help="Also check forward mode."),
    click.option("--batched", is_flag=True, help="Also check the backward pass on a batch of cotangents."),
    click.option("--waive", multiple=True, metavar="PROBE=WHY", help="Skip a probe."),
    click.option("--approx", type=float, help="The relative error of a known approximation."),
    click.option("--seed", type=int, default=0, help="The same seed gives the same run."),
    click.option("--max-examples", type=int, help="The most draws for each dtype and device."),
    click.option("--seconds", type=float, help="Stop after this long."),
    click.option("--replay", help="Check only the draw that a failure printed."),
]
Command = Callable[..., None]


def with_options(options: Sequence[Callable[[Command], Command]]) -> Callable[[Command], Command]:
    return lambda command: reduce(lambda inner, option: option(inner), reversed(options), command)


@click.command()
@with_options(SEARCH_OPTIONS)
def explore(target: str, **given: Any) -> None:
    """Look for sizes and values at which a layer's gradient is wrong.

    LAYER is a function, an autograd.Function, a module, or a module class that takes no arguments. Say what it takes
    with --shapes, --inputs, or a formula as --against.
    """
    _search("explore", target, given)


@click.command()
@with_options(SEARCH_OPTIONS)
def prove(target: str, **given: Any) -> None:
    """Explore a layer, then prove its gradients for all sizes and values, from its code.

    It takes what `gradproof explore` takes.
    """
    _search("prove", target, given)


def _search(name: str, target: str, given: dict[str, Any]) -> None:
    layer, options = layer_call(target, given)
    try:
        result = getattr(gradproof, name)(layer, **options)
    except (GradientError, Inconclusive) as error:
        result = error.result
    again = f"reproduce: the same command with --replay {shlex.quote(result.replay)}"
    notes = [again if note.startswith("reproduce:") and result.replay else note for note in result.notes]
    click.echo(replace(result, notes=notes))
    raise click.exceptions.Exit(STATUSES[result.verdict])


def layer_call(target: str, given: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """The layer, and the options as Python takes them."""
    is_plain = bool(TARGET.fullmatch(given.get("against") or ""))
    if given["shapes"] is None and not given["inputs"] and (is_plain or not given.get("against")):
        formula = ", or --against FORMULA" * ("against" in given)
        raise UsageError(f'say what the layer takes: --shapes "N H, H", --inputs FILE:FUNCTION{formula}')
    options = {name: value for name, value in given.items() if value not in (None, ())}
    options["sizes"] = {name: _sizes(text) for name, text in _pairs("--size", given["sizes"]).items()}
    options["kwargs"] = {name: _literal(text) for name, text in _pairs("--kwarg", given["kwargs"]).items()}
    options |= {"waive": _pairs("--waive", given["waive"])} if "waive" in given else {}
    layer = _load(target)
    options |= {name: _load(given[name]) for name in ["inputs"] * bool(given["inputs"]) + ["against"] * is_plain}
    return layer, {name: value for name, value in options.items() if value != {} and (name, value) != ("seed", 0)}


def _pairs(option: str, texts: Sequence[str]) -> dict[str, str]:
    if bad := [text for text in texts if "=" not in text]:
        raise UsageError(f"{option} takes NAME=VALUE, not {bad[0]!r}")
    return dict(text.split("=", 1) for text in texts)


def _sizes(text: str) -> Sequence[int]:
    if not (match := SIZES.fullmatch(text.replace(" ", ""))):
        raise UsageError(f"--size takes sizes such as 64, 32,64 or 2-64, not {text!r}")
    return range(int(match[1]), int(match[2]) + 1) if match[1] else list(map(int, text.split(",")))


def _literal(text: str) -> Any:
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError):
        return text


def _load(target: str) -> Any:
    """A module class is instantiated."""
    found, name = load(target), target.rpartition(":")[2]
    if not (isinstance(found, type) and hasattr(found, "named_parameters")):
        return found

    from ..checking.explore.spaces import seeded

    try:
        with seeded(0):
            return found()
    except Exception as error:
        raise UsageError(f"{name}() raised {type(error).__name__}: {error}; name an instance instead") from None
