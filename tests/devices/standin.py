"""A second device, "gpu", for a torch that has only the CPU: a backend in Python over host memory.

Importing this module registers it for the rest of the process, so tests use it through `tests.devices.process`.

As on CUDA, `.numpy()` is refused, operators refuse CPU operands other than scalars and indices, the device has a
generator of its own, backward passes run on autograd's device thread, and an index or value outside an operator's
domain ends all use of the device.
"""

from collections import Counter
from contextlib import contextmanager, nullcontext
from functools import partial
from types import SimpleNamespace

import torch
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

NAME = "gpu"
COUNT = Counter()
"""Of "kernel", "sync" (the host waits for the device) and "assert"."""

SYNCHRONISING = {"_local_scalar_dense", "_unique", "_unique2", "equal", "masked_select", "nonzero"}
TAKING_HOST_OPERANDS = {"_copy_from", "_ctc_loss", "_index_put_impl_", "index", "index_put_"}
ASSERTING = ("_embedding_bag", "_index_put", "bernoulli", "binary_cross_entropy", "gather", "index", "multinomial")
ASSERTING += ("nll_loss", "scatter", "take")
"""The beginnings of the names of operators that check their domain inside the kernel."""
WITHOUT_CPU_KERNEL = {"_copy_from", "convolution", "convolution_backward", "native_group_norm"}

_HostGenerator, _GENERATOR = torch.Generator, torch.Generator().manual_seed(0)
_ON_CPU = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_setup_privateuseone_for_python_backend(
    NAME,
    SimpleNamespace(
        is_initialized=lambda: True,
        is_available=lambda: True,
        current_device=lambda: 0,
        device_count=lambda: 1,
        _is_in_bad_fork=lambda: False,
        synchronize=lambda device=None: None,
        manual_seed_all=_GENERATOR.manual_seed,
        get_rng_state=lambda device=None: _GENERATOR.get_state(),
        set_rng_state=lambda state, device=None: _GENERATOR.set_state(state),
        get_amp_supported_dtype=lambda: [torch.float16, torch.bfloat16],
    ),
)
DEVICE, CPU = torch.device(NAME, 0), torch.device("cpu")


class _AnyDevice(type):
    """A backend in Python cannot register a generator, so one for any device is made on the host."""

    def __instancecheck__(cls, value):
        return isinstance(value, _HostGenerator)

    def __call__(cls, device=None):
        return _HostGenerator()


torch.Generator = _AnyDevice("Generator", (), {})


def _on_host(value):
    """A CPU tensor over the same memory."""
    if isinstance(value, torch.device):
        return CPU
    if not isinstance(value, torch.Tensor) or value.is_cpu:
        return value
    twin = torch.empty(0, dtype=value.dtype, device=CPU)
    twin.set_(value.untyped_storage().host, value.storage_offset(), value.shape, value.stride())
    torch._C._set_conj(twin, value.is_conj())
    torch._C._set_neg(twin, value.is_neg())
    return twin


def _on_device(result, operand):
    """A device tensor over the memory of a host result. It is the `operand` if the kernel returned that."""
    if not isinstance(result, torch.Tensor):
        return result
    if operand is not None and (operand.is_cpu or operand.shape == result.shape):
        return operand
    target = torch._C._acc.create_empty_tensor((0,), result.dtype) if operand is None else operand
    host = result.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(host.data_ptr(), DEVICE, host.nbytes())
    storage.host = host
    layout = result.storage_offset(), result.shape, result.stride()
    torch.ops.aten.set_.source_Storage_storage_offset.redispatch(_ON_CPU, target, storage, *layout)
    return target


@contextmanager
def _own_generator():
    saved = torch.get_rng_state()
    torch.set_rng_state(_GENERATOR.get_state())
    try:
        yield
    finally:
        _GENERATOR.set_state(torch.get_rng_state())
        torch.set_rng_state(saved)


def _admit(operator, name, tensors):
    """Refuse what CUDA refuses, and count the launch."""
    if COUNT["assert"]:
        raise RuntimeError("device-side assert triggered")
    is_copy = name == "_copy_from"
    for k, x in enumerate(() if is_copy else tensors[:1] if name in TAKING_HOST_OPERANDS else tensors):
        if x.is_cpu and (x.ndim or (k == 0 and operator._schema.is_mutable)):
            raise RuntimeError(f"Expected all tensors to be on the same device, but {operator} got {DEVICE} and cpu")
    is_masked = name == "index" and any(x.dtype == torch.bool for x in tensors[1:])
    COUNT["kernel"] += not name.startswith("empty")
    COUNT["sync"] += name in SYNCHRONISING or is_masked or (is_copy and any(x.is_cpu for x in tensors))


def _launch(operator, name, /, *args, **kwargs):
    tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
    _admit(operator, name, tensors)
    twins = {id(x): _on_host(x) for x in tensors}
    args, kwargs = tree_map(lambda x: twins[id(x)] if id(x) in twins else _on_host(x), (args, kwargs))
    # A wrapped number arrives as a plain one, which the overload for tensors may refuse.
    pairs = zip(args, operator._schema.arguments, strict=False)
    has_number = any(type(x) in (int, float) and str(declared.type) == "Tensor" for x, declared in pairs)
    kernel = operator.overloadpacket if has_number else operator
    with torch.no_grad(), _own_generator() if torch.Tag.nondeterministic_seeded in operator.tags else nullcontext():
        try:
            results = args[1].copy_(args[0]) if name == "_copy_from" else kernel(*args, **kwargs)
        except (IndexError, RuntimeError):
            COUNT["assert"] += name.startswith(ASSERTING)
            raise
    operands = {id(twins[id(x)]): x for x in tensors}
    return tree_map(lambda y: _on_device(y, operands.get(id(y))), results)


def _register(library):
    for qualified in torch._C._dispatch_get_all_op_names():
        namespace, _, full_name = qualified.partition("::")
        name, _, overload = full_name.partition(".")
        has = partial(torch._C._dispatch_has_kernel_for_dispatch_key, qualified)
        if namespace != "aten" or name == "_fused_sdp_choice":
            continue
        if name in WITHOUT_CPU_KERNEL or (has("CPU") and not has("CompositeImplicitAutograd")):
            operator = getattr(getattr(torch.ops.aten, name), overload or "default")
            kernel = partial(operator.redispatch, _ON_CPU) if operator.is_view else partial(_launch, operator, name)
            library.impl(full_name, kernel, "PrivateUse1")
    for key in ("Conjugate", "Negative"):  # Otherwise resolving a conjugate copies, and the copy resolves it again.
        library.impl("_copy_from", torch.library.fallthrough_kernel, key)
    return library


_LIBRARY = _register(torch.library.Library("aten", "IMPL"))
