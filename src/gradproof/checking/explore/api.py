"""`explore`: search each dtype and device, then shrink and describe a failure, or sum up."""

import functools
import inspect
import itertools
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Concatenate, NamedTuple, ParamSpec

import torch

import gradproof.settings
from gradproof.checking.api import attempted, conclude
from gradproof.checking.explore.draw import Draw
from gradproof.checking.explore.failure import Spelling, describe, replayed, spelling
from gradproof.checking.explore.search import Search
from gradproof.checking.explore.spaces import Request, Setting, spaces_for
from gradproof.checking.explore.summary import summarise
from gradproof.checking.explore.trials import Runner
from gradproof.checking.explore.watch import watching
from gradproof.checking.layers.pytorch.preparing.against import as_formula
from gradproof.checking.layers.pytorch.values.names import name_of
from gradproof.checking.options import Options
from gradproof.errors import UsageError, explained
from gradproof.results import Result

if TYPE_CHECKING:
    from gradproof.symbolic.derivation import Derivation


P = ParamSpec("P")


class Exploration(NamedTuple):
    result: Result
    error: Exception | None
    """What the layer raised, if that decided it."""
    searches: list[Search]
    options: Options
    said: Callable[[], Spelling]


def exploration(
    layer: Callable[..., Any],
    /,
    *args: Any,
    shapes: "str | Derivation | None" = None,
    inputs: Callable[..., Any] | None = None,
    sizes: Mapping[str, Any] | None = None,
    against: Any = None,
    kwargs: Mapping[str, Any] | None = None,
    wrt: Sequence[Any] | None = None,
    order: int = 1,
    jvp: bool = False,
    batched: bool = False,
    probes: Sequence[str] | None = None,
    waive: Mapping[str, str] | None = None,
    approx: float | None = None,
    seed: int | None = None,
    dtypes: Sequence[Any] | None = None,
    devices: Sequence[torch.device | str] | None = None,
    max_examples: int | None = None,
    seconds: float | None = None,
    replay: str | None = None,
) -> Exploration:
    given = {name: value for name, value in locals().items() if value is not _DEFAULTS.get(name, value)}
    seed = gradproof.settings.active.seed if seed is None else seed
    if seed:
        given["seed"] = seed  # So that the call which a failure prints works outside pytest too.
    started, said = time.monotonic(), functools.partial(spelling, layer, len(args), given)
    request = request_for(layer, args, kwargs, wrt, shapes, sizes, inputs, against)
    options = Options(request.against, seed, order, jvp, probes, {} if waive is None else waive, approx or 0.0, batched)
    _require_positive("max_examples", max_examples, (int,))
    _require_positive("seconds", seconds, (int, float))
    pairs = itertools.product(_listed("devices", devices, _device), _listed("dtypes", dtypes, _dtype))
    settings = [Setting(dtype, device) for device, dtype in pairs]
    searches, uncompiled = list[Search](), dict[str, str]()
    with explained(name_of(layer)), watching(name_of(layer), uncompiled) as tick:
        for done, setting in enumerate(settings):
            # Each setting gets an equal share of the time.
            deadline = None if seconds is None else started + seconds * (done + 1) / len(settings)
            runners = [Runner(space, options, deadline, tick) for space in spaces_for(request, setting)]
            if replay is not None:
                result, error = replayed(runners, Draw.from_token(replay))
                if result.passed and done + 1 < len(settings):
                    continue
                break
            searches.append(search := Search(runners, max_examples))
            if search.failure:
                result, error = describe(search, said())
                break
        else:
            result, error = summarise(searches, max_examples), None
    draws = Counter(trial.outcome for search in searches for trial in search.runner.trials)
    result = replace(result, not_checked=result.not_checked | uncompiled, draws=dict(draws))
    return Exploration(replace(result, seconds=time.monotonic() - started), error, searches, options, said)


_DEFAULTS = dict(exploration.__kwdefaults__ or {})


def request_for(
    layer: Any,
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None,
    wrt: Sequence[Any] | None,
    shapes: "str | Derivation | None",
    sizes: Mapping[str, Any] | None,
    inputs: Callable[..., Any] | None,
    against: Any,
) -> Request:
    formula = as_formula(against, kwargs)
    against = formula or against
    if shapes is not None and not isinstance(shapes, str):
        formula, shapes = as_formula(shapes, kwargs), None
        if formula is None or args or inputs:
            raise UsageError('shapes must be text, such as "N H, H", or with no other arguments a Derivation')
    return Request(layer, args, kwargs, wrt, shapes, sizes, inputs, formula, against).in_tensors()


def taking(
    start: Callable[Concatenate[Any, P], Exploration],
) -> Callable[[Callable[[Exploration], Result]], Callable[Concatenate[Any, P], Result]]:
    """Makes a public function, with the arguments of `start`, from what it does with the exploration."""

    def public(finish: Callable[[Exploration], Result]) -> Callable[Concatenate[Any, P], Result]:
        def checker(layer: Any, /, *args: P.args, **options: P.kwargs) -> Result:
            __tracebackhide__ = True
            return finish(start(layer, *args, **options))

        functools.update_wrapper(checker, finish)
        vars(checker)["__signature__"] = inspect.signature(start).replace(return_annotation=Result)
        return attempted(checker)

    return public


@taking(exploration)
def explore(explored: Exploration) -> Result:
    """Look for values and sizes at which `check` fails, and shrink what is found.

    The arguments are like the example `args`, with other sizes where `shapes` names them; or those of a formula in
    `against` or `shapes`; or what `inputs` makes from `sizes`. `max_examples` bounds the draws for each dtype and
    device, and `seconds` the whole search. `replay` checks the one draw that a failure printed. It returns and raises
    as `check` does.

    >>> explore(torch.tanh, torch.linspace(-2, 2, 5), shapes="N", against=torch.tanh, max_examples=10).verdict
    'pass'
    """
    __tracebackhide__ = True
    return conclude(explored.result, explored.error)


def _require_positive(name: str, value: Any, types: tuple[type, ...]) -> None:
    if value is not None and not (type(value) in types and value > 0):
        raise UsageError(f"{name} must be a positive {'number' if float in types else 'integer'}, not {value!r}")


def _listed(name: str, given: Any, convert: Callable[[Any], Any]) -> list[Any]:
    if given is None:
        return [None]
    if not (values := [given] if isinstance(given, str) or not hasattr(given, "__iter__") else list(given)):
        raise UsageError(f"{name} is empty, so nothing would be checked")
    return list(dict.fromkeys(map(convert, values)))


def _dtype(given: Any) -> torch.dtype:
    name = given if isinstance(given, str) else getattr(given, "__name__", None) or getattr(given, "name", None)
    dtype = getattr(torch, name.removeprefix("torch."), None) if isinstance(name, str) else given
    if not isinstance(dtype, torch.dtype) or not (dtype.is_floating_point or dtype.is_complex) or dtype.itemsize < 2:
        raise UsageError(f"dtypes takes floating dtypes of 16 bits or more, such as torch.float32, not {given!r}")
    return dtype


def _device(given: Any) -> torch.device:
    try:
        return torch.zeros(1, device=given).device
    except (RuntimeError, TypeError, AssertionError, ImportError) as error:
        reason = str(error).strip().partition("\n")[0][:120]
        raise UsageError(f"the device {given!r} cannot be used: {reason}") from None
