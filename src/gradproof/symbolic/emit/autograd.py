"""The layer around a module's generated functions: an `autograd.Function` in torch, and a `custom_vjp` in JAX."""

from ..formula import Formula
from .function import python_names, signature
from .naming import WANTED

_TEMPLATE = '''\
class Function(torch.autograd.Function):
    """Takes the arguments, then the constants."""

    generate_vmap_rule = True

    @staticmethod
    def forward(*given: Any) -> Any:
        return _detached(forward(*given[:{arguments}], **_constants(given[{arguments}:])))

    @staticmethod
    def setup_context(ctx: Any, given: Any, output: Any) -> None:
        ctx.save_for_backward(*given[:{arguments}])
        ctx.save_for_forward(*given[:{arguments}])
        ctx.constants = given[{arguments}:]

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> Any:
        wanted = frozenset(name for n, name in {inputs}.items() if ctx.needs_input_grad[n])
        given = *cotangents, *ctx.saved_tensors, *ctx.constants, wanted
        gradients = Backward.apply(*given)  # type: ignore[no-untyped-call]
        return {gradients}

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        return _last(jvp, _constants(ctx.constants), {tangents}, *ctx.saved_tensors)


class Backward(torch.autograd.Function):
    """`backward`, made differentiable. Takes the cotangents, the arguments, the constants, then what is wanted."""

    generate_vmap_rule = True

    @staticmethod
    def forward(*given: Any) -> Any:
        return _detached(backward(*given[:{tensors}], **_constants(given[{tensors}:-1]), {wanted}=given[-1]))

    @staticmethod
    def setup_context(ctx: Any, given: Any, output: Any) -> None:
        ctx.save_for_backward(*given[:{tensors}])
        ctx.save_for_forward(*given[:{tensors}])
        ctx.constants = given[{tensors}:-1]

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> Any:
        saved = ctx.saved_tensors
        pairs = zip(cotangents, {positions}, strict=True)
        seeds = [torch.zeros_like(saved[n]) if seed is None else seed for seed, n in pairs]
        found = _last(double_backward, _constants(ctx.constants), *seeds, *saved)
        gradients = found[{outputs}:]
        return *found[:{outputs}], {gradients}, None

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        return _Last.jvp(ctx, *tangents)


def _constants(values: Any) -> dict[str, Any]:
    return dict(zip({keywords}, values, strict=True))


{signature}
    """The layer, for autograd. Differentiating `forward` itself would ignore stop and surrogate."""
    return Function.apply({passed})  # type: ignore[no-untyped-call]'''


_IN_JAX = '''\
{signature}
    """The layer, as a `custom_vjp`. Differentiating `forward` itself would ignore stop and surrogate."""
    return _layer((forward, backward, double_backward), {inputs}, {outputs}, {{{constants}}}, {arguments})'''


def custom_vjp_source(formula: Formula) -> str:
    names = python_names(formula)
    return _IN_JAX.format(
        signature=signature("apply", formula, names, "Any"),
        inputs=[formula.arguments.index(each) for each in formula.inputs],
        outputs=len(formula.outputs),
        constants=", ".join(f'"{names[each.name]}": {names[each.name]}' for each in formula.constants),
        arguments=", ".join(names[each.name] for each in formula.arguments),
    )


def autograd_source(formula: Formula) -> str:
    names = python_names(formula)
    keywords = [names[constant.name] for constant in formula.constants]
    inputs = formula.inputs
    slots = [f"gradients[{inputs.index(each)}]" if each in inputs else "None" for each in formula.arguments]
    return _TEMPLATE.format(
        arguments=len(formula.arguments),
        outputs=len(formula.outputs),
        tensors=len(formula.outputs) + len(formula.arguments),
        gradients=", ".join(slots + ["None"] * len(keywords)),
        tangents=", ".join(f"tangents[{formula.arguments.index(each)}]" for each in inputs),
        keywords=keywords,
        wanted=names[WANTED],
        inputs={formula.arguments.index(each): each.name for each in inputs},
        positions=[len(formula.outputs) + formula.arguments.index(each) for each in inputs],
        signature=signature("apply", formula, names, "Any"),
        passed=", ".join([f"*_tensors({', '.join(names[each.name] for each in formula.arguments)})", *keywords]),
    )
