"""The forms of `explore`. Each is a space: it turns a draw into a call of the layer, in one dtype on one device."""

import copy
import inspect
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from gradproof.checking.explore.draw import GIVEN, Draw
from gradproof.checking.explore.makers import Maker, Rules, after_example, after_formula, after_shapes
from gradproof.checking.explore.segments import Segments
from gradproof.checking.explore.sizes import allowed_sizes, nearest
from gradproof.checking.explore.sources import Outside
from gradproof.checking.layers.base import Bridge
from gradproof.checking.layers.jax.entry import Given, in_tensors
from gradproof.checking.layers.pytorch.preparing.against import prepare_against, reference_for
from gradproof.checking.layers.pytorch.preparing.prepare import LayerCall
from gradproof.checking.layers.pytorch.running.call import Slot
from gradproof.checking.layers.pytorch.state.isolation import State, isolated
from gradproof.checking.layers.pytorch.state.reach import Reach
from gradproof.checking.layers.pytorch.values.arguments import Arguments
from gradproof.checking.layers.pytorch.values.names import argument_names
from gradproof.checking.layers.pytorch.values.nests import tensors_in
from gradproof.checking.numerics.tensors import is_inexact
from gradproof.errors import UsageError

if TYPE_CHECKING:
    from gradproof.symbolic.derivation import Derivation

KERNEL_DTYPES = (torch.float64, torch.float32, torch.bfloat16, torch.float16)
"""With no example to go by, the first of these that the layer takes is used."""
LONGEST = re.compile(r"max.*(len|seq)", re.I)
UNCONVERTED = "closed over by the layer, where dtypes= and devices= cannot convert it; pass it in"
VARIADIC = (inspect.Parameter.VAR_KEYWORD, inspect.Parameter.VAR_POSITIONAL)


@dataclass(frozen=True)
class Request:
    """What the user said of the layer and its arguments."""

    layer: Any
    args: Sequence[Any]
    kwargs: Mapping[str, Any] | None
    wrt: Sequence[Any] | None
    shapes: str | None
    sizes: Mapping[str, Any] | None
    inputs: Callable[..., Any] | None
    formula: "Derivation | None"
    against: Any

    def in_tensors(self) -> "Request":
        """The same, with a JAX function and its arrays in terms of tensors."""
        given = in_tensors(Given(self.layer, self.args, self.kwargs, self.wrt), self.against is not None)
        return replace(self, **given._asdict())

    def named(self, args: Sequence[Any]) -> dict[str, Any]:
        """The arguments by name, the positional ones first."""
        return dict(zip(argument_names(self.layer, len(args)), args, strict=True)) | dict(self.kwargs or {})

    def changed(self, args: Sequence[Any], changes: Mapping[str, Any]) -> LayerCall:
        """The call with other values of the named arguments."""
        if not changes:
            return self.prepare(args)
        named = self.named(args)
        named |= {name: tuple(new) if isinstance(named.get(name), tuple) else new for name, new in changes.items()}
        items = list(named.items())
        return replace(self, kwargs=dict(items[len(args) :])).prepare([value for _, value in items[: len(args)]])

    def prepare(self, args: Sequence[Any]) -> LayerCall:
        return prepare_against(self.against, self.formula, self.layer, args, self.kwargs, self.wrt)


@dataclass(frozen=True)
class Setting:
    """A dtype and a device; None leaves that as it is."""

    dtype: torch.dtype | None = None
    device: torch.device | None = None

    def convert(self, nest: Any) -> Any:
        """Only tensors with the dtype of the first floating one are cast, so mixed precision stays mixed."""
        if self == Setting():
            return nest
        arguments = Arguments([nest], {}, [""])
        tensors = {id(leaf): leaf for leaf in arguments.leaves if isinstance(leaf, Tensor)}
        lead = next((x.dtype.to_real() for x in tensors.values() if is_inexact(x)), None)
        for key, x in tensors.items():
            dtype = x.dtype
            if self.dtype and is_inexact(x) and x.dtype.to_real() == lead:
                dtype = self.dtype.to_complex() if x.is_complex() else self.dtype.to_real()
            tensors[key] = x.detach().to(self.device, dtype).requires_grad_(x.requires_grad)
        return arguments.rebuilt([tensors.get(id(leaf), leaf) for leaf in arguments.leaves])[0][0]

    def convert_layer(self, layer: Any) -> Any:
        if self == Setting() or (module := _module_of(layer)) is None:
            return layer
        try:
            twin = copy.deepcopy(module).to(device=self.device, dtype=self.dtype)
        except Exception as error:
            raise UsageError(f"dtypes= and devices= copy the module, which raised {error!r:.160}") from error
        return twin if module is layer else getattr(twin, layer.__name__)


def _module_of(layer: Any) -> nn.Module | None:
    owner = layer if isinstance(layer, nn.Module) else getattr(layer, "__self__", None)
    return owner if isinstance(owner, nn.Module) else None


class Space:
    maker: Maker
    example: Draw | None = None
    """The draw that gives the user's own arguments."""
    frozen: Sequence[Slot] = ()
    """The tensors of the example that get no gradient there, unless `wrt` or a formula says which do."""

    def __init__(self, request: Request, setting: Setting) -> None:
        self.request, self.setting = replace(request, layer=setting.convert_layer(request.layer)), setting
        self.has_default_wrt = request.wrt is None

    @property
    def bridge(self) -> Bridge | None:
        return self.request.layer if isinstance(self.request.layer, Bridge) else None

    @contextmanager
    def call(self, draw: Draw) -> Iterator[LayerCall]:
        """The call for a draw. Within this, a module's parameters have the drawn values."""
        raise NotImplementedError
        yield


@contextmanager
def _holding(pairs: Sequence[tuple[Tensor, Tensor]]) -> Iterator[None]:
    with ExitStack() as stack:
        for parameter, values in pairs:
            stack.callback(setattr, parameter, "data", parameter.data)
            parameter.data = values
        yield


class ExampleSpace(Space):
    def __init__(self, request: Request, setting: Setting) -> None:
        super().__init__(request, setting)
        self.template = request.prepare(request.args)
        if setting != Setting():
            args, kwargs = setting.convert((request.args, request.kwargs))
            closed_over = [self.template.slots[k].name for k in self.template.closed_over]
            wrt = [slot.name for slot in self.template.variables if slot.name not in closed_over]
            if closed_over and (request.wrt is not None or not wrt):
                raise UsageError(f"{closed_over[0]} is {UNCONVERTED}")
            omitted = self.template.omitted | dict.fromkeys(closed_over, UNCONVERTED)
            self.request = replace(self.request, kwargs=kwargs, wrt=wrt)
            self.template = self.request.prepare(args)
            self.template.omitted = omitted
        self.maker = maker = after_example(self.template, request.shapes, request.sizes)
        self.example = maker.ordinary.with_kinds(dict.fromkeys(maker.ordinary.kinds, GIVEN))
        allowed = {name: nearest(maker.axes[name], size) for name, size in self.example.sizes.items()}
        maker.ordinary = maker.ordinary.with_sizes(allowed)
        if request.formula:
            maker.rules = Rules(request.formula, reference_for(self.template, request.formula).formula_names)
        elif self.has_default_wrt:
            self.frozen = [slot for slot in self.template.slots if not slot.varies]

    @contextmanager
    def call(self, draw: Draw) -> Iterator[LayerCall]:
        if self.example and draw.token == self.example.token:
            yield self.template
            return
        pairs = list(zip(self.template.slots, self.maker.make(draw), strict=True))
        variables = [slot for slot in self.template.slots if slot.varies or slot.name in draw.trained]
        names = {slot.name for slot in variables}
        tensors = [slot.tensor if slot.captured else x.requires_grad_(slot.name in names) for slot, x in pairs]
        args, kwargs = self.template.arguments.fill(tensors)
        wrt = [slot.tensor if slot.captured else slot.name for slot in variables]
        with _holding([(slot.tensor, x) for slot, x in pairs if slot.captured]):
            request = replace(self.request, kwargs=kwargs, wrt=wrt)
            yield request.changed(args, {**self._longest(draw, tensors), **draw.switches, **draw.choices})

    def _longest(self, draw: Draw, tensors: Sequence[Tensor]) -> dict[str, int]:
        """A kernel for packed sequences is told how long the longest may be, and that has to stay true."""
        pairs = zip(self.maker.sources, tensors, strict=True)
        if not (found := [source.longest(x, draw) for source, x in pairs if isinstance(source, Segments)]):
            return {}
        named = self.request.named(self.request.args).items()
        return {name: max(value, *found) for name, value in named if type(value) is int and LONGEST.search(name)}


class DescribedSpace(Space):
    """There is no example: a formula or `shapes` says what the arguments are."""

    def __init__(self, request: Request, setting: Setting, dtype: torch.dtype, with_noise: bool) -> None:
        super().__init__(request, setting)
        module, formula = _module_of(self.request.layer), request.formula
        named: dict[str, Tensor] = dict(module.named_parameters()) if module else {}
        self.parameters = list(named.values())
        like = torch.empty(0, dtype=dtype, device=self.parameters[0].device if named else setting.device)
        self.constant = {argument.name for argument in formula.arguments if argument.kind != "input"} if formula else ()
        if formula:
            self.maker = after_formula(formula, like, request.sizes, request.shapes, self.parameters, with_noise)
        else:
            self.maker = after_shapes(request.layer, like, request.sizes, request.shapes or "", named)

    @contextmanager
    def call(self, draw: Draw) -> Iterator[LayerCall]:
        tensors, passed = self.maker.make(draw), len(self.maker.sources) - len(self.parameters)
        pairs = zip(self.maker.sources, tensors[:passed], strict=False)
        args = [x.requires_grad_(source.name not in self.constant) for source, x in pairs]
        with _holding(list(zip(self.parameters, tensors[passed:], strict=True))):
            yield self.request.changed(args, {**draw.switches, **draw.choices})


@contextmanager
def seeded(seed: int, device: torch.device | None = None) -> Iterator[None]:
    """Within this the global generators start from the seed; after it they are as they were."""
    device = device or torch.accelerator.current_accelerator(check_available=True)
    generators = State(Reach(), [torch.empty(0, device=device).device])
    with isolated(seed, generators):
        generators.rewind()
        yield


class FactorySpace(Space):
    """The user's `inputs` makes the arguments, from the global generators."""

    def __init__(self, request: Request, setting: Setting) -> None:
        super().__init__(request, setting)
        if not callable(request.inputs):
            raise UsageError("inputs must be a function from sizes to arguments: inputs=lambda N: torch.randn(N)")
        try:
            self.factory, signature = request.inputs, inspect.signature(request.inputs)
        except ValueError:
            raise UsageError("inputs must name its sizes: inputs=lambda N: torch.randn(N)") from None
        named = [each for each in signature.parameters.values() if each.kind not in VARIADIC]
        needed = [each.name for each in named if each.default is each.empty]
        defaults: dict[str, Any] = {"dtype": torch.get_default_dtype(), "device": torch.get_default_device()}
        self.told = {name: value for name, value in defaults.items() if name in needed}
        self.told |= {name: wish for name, wish in vars(setting).items() if name in signature.parameters and wish}
        if self.bridge and "dtype" in self.told:
            self.told["dtype"] = self.bridge.dtype(self.told["dtype"])
        listed = request.sizes if isinstance(request.sizes, Mapping) else ()
        axes = allowed_sizes(dict.fromkeys([*(n for n in needed if n not in defaults), *listed]), request.sizes)
        try:
            signature.bind(**dict.fromkeys(axes), **self.told)
        except TypeError:
            raise UsageError(f"inputs takes {signature}, but the sizes are ({', '.join(axes)})") from None
        self.maker = Maker([], axes, lambda _: [])

    @contextmanager
    def call(self, draw: Draw) -> Iterator[LayerCall]:
        with seeded(draw.seed, self.setting.device):
            try:
                made = self.factory(**draw.sizes, **self.told)
            except Exception as error:
                raise Outside(f"inputs raised {type(error).__name__}: {error}") from error
        is_named = isinstance(made, Mapping)
        args, kwargs = ((), made) if is_named else (made if isinstance(made, tuple | list) else (made,), {})
        request = replace(self.request, args=args, kwargs={**(self.request.kwargs or {}), **kwargs}).in_tensors()
        self.request = replace(self.request, layer=request.layer)
        given = request.kwargs or {}
        setting = replace(self.setting, **dict.fromkeys(self.told.keys() - ({"dtype"} if self.bridge else set())))
        args, kwargs = setting.convert((request.args, {name: given[name] for name in kwargs}))
        yield replace(request, kwargs={**given, **kwargs}).prepare(args)


def spaces_for(request: Request, setting: Setting) -> list[Space]:
    """The ways to call the layer that the request leaves open, the most likely first."""
    if request.inputs is not None:
        if request.args or request.shapes is not None:
            raise UsageError("inputs= makes the arguments, so pass neither example arguments nor shapes= with it")
        return [FactorySpace(request, setting)]
    module = _module_of(request.layer)
    is_described = request.formula is not None or request.shapes is not None
    if request.args or tensors_in(request.kwargs) or (module and not is_described):
        return [ExampleSpace(request, setting)]
    if not is_described:
        raise UsageError("explore needs example arguments, or shapes=, or inputs=, or a formula as against=")
    own = [parameter.dtype for parameter in module.parameters()][:1] if module else []
    has_noise = request.formula and any(argument.kind == "noise" for argument in request.formula.arguments)
    usual = [each for each in KERNEL_DTYPES if not isinstance(request.layer, Bridge) or request.layer.has_dtype(each)]
    dtypes = [setting.dtype] if setting.dtype else own or usual
    # A module's parameters could be mistaken for noise, so a module is taken to draw its own.
    noises = (True,) if not has_noise else (False,) if own else (True, False)
    return [DescribedSpace(request, setting, dtype, with_noise) for dtype in dtypes for with_noise in noises]
