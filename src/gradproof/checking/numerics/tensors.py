"""Small tensor tools. The engine sees only real tensors: a complex one has a last axis of size 2."""

import functools
import itertools
import math
import random
import weakref
from collections import deque
from collections.abc import Callable, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

Tensors = list[Tensor]
Cotangents = Sequence[Tensor | None]
"""One entry per output; None for an output that is not used."""

CPU = torch.device("cpu")
OFFSET_BITS = 16
POOL, OFFSETS = 2**20, 2**OFFSET_BITS
QUANTILE_SAMPLE = 1024
LARGE, HUGE = 2**14, 2**18
ALIGNMENT, MOST_SPARE = 64, 4
LEVELS, OVERLAP = 64, 61


def is_inexact(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def as_real(tensor: Tensor) -> Tensor:
    if tensor.layout is not torch.strided:
        tensor = tensor.to_dense()
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def as_native(real: Tensor, like: Tensor) -> Tensor:
    """The inverse of `as_real`."""
    return torch.view_as_complex(real.clone(memory_format=torch.contiguous_format)) if like.is_complex() else real


def wide_device(device: torch.device) -> torch.device:
    """Where float64 arithmetic for this device is done."""
    return CPU if device.type == "mps" else device


_spare: weakref.WeakValueDictionary[int, deque[np.ndarray]] = weakref.WeakValueDictionary()
"""Freed blocks by size. They are kept only while another of that size is in use."""


def room(like: Tensor, dtype: torch.dtype = torch.float64) -> Tensor | None:
    """Memory for a result of this shape, to pass as `out=`. None where torch's own will do.

    torch's large blocks fault page by page, which costs more than the arithmetic, and leave holes in the heap. These
    are reused, and NumPy asks for huge pages. Their storage cannot be resized, so they are not for the user's code.
    """
    if like.numel() < HUGE or not (like.is_cpu and like.layout == torch.strided and like.is_contiguous()):
        return None
    size = like.numel() * dtype.itemsize
    spare = _spare.setdefault(size, deque(maxlen=MOST_SPARE))
    block = spare.pop() if spare else np.empty(size + ALIGNMENT, np.uint8)
    lent = block[-block.ctypes.data % ALIGNMENT :][:size]
    weakref.finalize(lent, spare.append, block)
    memory = torch.from_numpy(lent).untyped_storage()
    return like.new_empty(0, dtype=dtype).set_(memory, 0, like.shape, like.stride())


def cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """A copy in that dtype."""
    return tensor.to(dtype, copy=True) if (out := room(tensor, dtype)) is None else out.copy_(tensor)


def wide(tensor: Tensor, copy: bool = False) -> Tensor:
    """The tensor in float64; itself if it already is, unless a copy is asked for."""
    if tensor.dtype == torch.float64 and not copy:
        return tensor
    return cast(tensor if tensor.is_cpu else tensor.to(wide_device(tensor.device)), torch.float64)


def widen(tensor: Tensor, dtype: torch.dtype = torch.float64) -> Tensor:
    """Any tensor, in at least this precision if it is floating or complex."""
    if not is_inexact(tensor):
        return tensor
    return tensor.to(dtype if tensor.element_size() == 1 else torch.promote_types(tensor.dtype, dtype))


def narrow(tensor: Tensor, like: Tensor) -> Tensor:
    """The inverse of `wide`."""
    return tensor if like.dtype == tensor.dtype else tensor.to(like.dtype).to(like.device)


def minus(a: Tensor, b: Tensor) -> Tensor:
    """The difference in float64. `b` may be broadcast."""
    return torch.sub(wide(a), wide(b), out=room(a))


def dot(a: Tensor, b: Tensor) -> float:
    return torch.dot(a.flatten(), b.flatten()).item()


def norm(tensor: Tensor) -> float:
    """The 2-norm of a float64 tensor, also where its squares overflow or underflow."""
    flat = tensor.flatten()
    square = flat.dot(flat).item()
    if 1e-280 < square < math.inf or not 0 < (largest := peak(flat)) < math.inf:
        return math.sqrt(square)
    return largest * norm(flat / largest)


def peak(tensor: Tensor) -> float:
    """The largest magnitude; NaN if there is a NaN."""
    if not tensor.numel():
        return 0.0
    low, high = torch.aminmax(tensor)
    return max(high.item(), -low.item()) if tensor.is_cpu else torch.maximum(high, -low).item()


def finite(tensor: Tensor, other: float = 0.0) -> Tensor:
    """A copy with this value in place of NaN and the infinities."""
    return torch.nan_to_num(tensor, other, other, other, out=room(tensor, tensor.dtype))


def all_finite(tensor: Tensor) -> bool:
    return math.isfinite(tensor.sum().item()) or bool(tensor.isfinite().all())


def equal(a: Tensor, b: Tensor) -> bool:
    """Whether they are equal. Zeros of opposite signs may or may not be, and so may NaN."""
    if a.numel() > LARGE and a.is_cpu and a.dtype == b.dtype and a.is_floating_point() and a.itemsize > 1:
        ours, theirs = ((x.detach().view(torch.int16) if x.itemsize == 2 else x).numpy(force=True) for x in (a, b))
        return np.array_equal(ours, theirs)  # Three times as fast as torch.
    return torch.equal(a, b)


def identical(a: Tensor, b: Tensor) -> bool:
    """Equal values, with NaN equal to itself."""
    return equal(a, b) or (a.shape == b.shape and bool(((a == b) | ((a != a) & (b != b))).all()))


def differing(ours: Sequence[Tensor], theirs: Sequence[Tensor]) -> list[int]:
    """The positions at which they are not `equal`. The host waits for a device only once."""
    pairs = {k: (a, b) for k, (a, b) in enumerate(zip(ours, theirs, strict=True)) if a is not b}
    if not pairs or any(a.is_cpu or a.device != ours[0].device or a.shape != b.shape for a, b in pairs.values()):
        return [k for k, pair in pairs.items() if not equal(*pair)]
    return list(itertools.compress(pairs, torch.stack([(a != b).any() for a, b in pairs.values()]).tolist()))


def sample(tensor: Tensor) -> Tensor:
    """Evenly spaced entries, enough for a quantile."""
    count = tensor.numel()
    return tensor if count <= QUANTILE_SAMPLE else tensor.reshape(-1)[:: (count // QUANTILE_SAMPLE) | 1]


def mostly_above(tensor: Tensor, level: float) -> bool:
    entries = sample(tensor)
    return 2 * int(F.hardshrink(entries, level).count_nonzero()) >= entries.numel()


def typical(tensor: Tensor) -> float:
    """The median of the magnitudes that are finite and not zero; 0 if there are none."""
    for entries in (sample(tensor), tensor):
        sizes = finite(entries).abs_()
        if len(sizes := sizes[sizes > 0]):
            return -sizes.neg_().median().item()  # Of two middle values, the larger.
    return 0.0


def over_slices(tensor: Tensor, reduction: Callable[..., Tensor]) -> Tensors:
    """For each axis, the reduction over all the others. A scalar counts as a vector, and an empty tensor has none."""
    axes = range(tensor.ndim)
    if not tensor.numel():
        return []
    if tensor.ndim < 2:
        return [tensor.reshape(-1)]
    return [reduction(tensor, [other for other in axes if other != axis]) for axis in axes]


def along(vector: Tensor, axis: int, like: Tensor) -> Tensor:
    """A vector with an entry for each slice, laid along that axis of a tensor."""
    return vector.view([-1 if k == axis else 1 for k in range(like.ndim)]).expand(like.shape)


def magnitudes(tensor: Tensor, at_zeros: float = 1.0) -> Tensor:
    """The size of each entry in float64. A zero gets that of a typical entry, times `at_zeros`."""
    size = finite(wide(tensor)).abs_()
    return size.masked_fill_(size == 0, (typical(size) or 1.0) * at_zeros)


def moved(tensor: Tensor, step: Tensor, times: float = 1.0) -> Tensor:
    """The tensor plus a float64 step, rounded to its own dtype."""
    return narrow(torch.add(wide(tensor), step, alpha=times, out=room(tensor)), tensor)


def inner(seeds: Cotangents, tensors: Sequence[Tensor]) -> float:
    return sum(dot(wide(seed), wide(tensor)) for seed, tensor in zip(seeds, tensors, strict=True) if seed is not None)


def rms(tensor: Tensor) -> float:
    return norm(tensor) / math.sqrt(tensor.numel() or 1)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def shortest(number: float, rounded: Callable[[float], float]) -> float:
    """The number with the fewest digits that is rounded to this one."""
    candidates = (float(f"{number:.{digits}g}") for digits in range(1, 18))
    return next((short for short in candidates if rounded(short) == number), number)


def unravel(position: int, shape: Sequence[int]) -> list[int]:
    return [position // math.prod(shape[axis + 1 :]) % size for axis, size in enumerate(shape)]


@functools.lru_cache(maxsize=1024)
def dense_strides(shape: tuple[int, ...], order: tuple[int, ...] | None = None) -> tuple[int, ...]:
    """The strides of a tensor with no gaps and its axes in `order`, outermost first."""
    strides, step = [0] * len(shape), 1
    for axis in reversed(order or range(len(shape))):
        strides[axis], step = step, step * shape[axis]
    return tuple(strides)


@functools.cache
def _pool(device: torch.device) -> Tensor:
    generator = torch.Generator(CPU).manual_seed(0)
    uniform = torch.rand(POOL + OFFSETS, generator=generator, dtype=torch.float64, device=CPU) - 0.5
    return (uniform + torch.copysign(torch.full_like(uniform, 0.5), uniform)).to(wide_device(device))


@functools.lru_cache(maxsize=16)
def _factors(amplitude: float, length: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """On a grid that is the same for like amplitudes, so that noise parts two equal values at all of them or none."""
    pool = _pool(device)
    pattern = pool[:length] if length <= len(pool) else pool.repeat(-(-length // len(pool)))
    levels = LEVELS
    while levels * LEVELS * 4 * torch.finfo(dtype).eps <= abs(amplitude):
        levels *= LEVELS
    return (pattern * levels).round_().mul_(amplitude / levels).add_(1).to(dtype).to(device)


class Draws:
    """Seeded random float64 tensors that touch no global generator. They are shared: never write to one."""

    def __init__(self, seed: int) -> None:
        self.random = random.Random(seed)

    def signed(self, like: Tensor) -> Tensor:
        """Random signs with magnitudes in [0.5, 1], so that no entry goes untested."""
        pool = _pool(like.device)
        if (count := like.numel()) <= POOL:
            return pool.as_strided(like.shape, dense_strides(like.shape), self.random.getrandbits(OFFSET_BITS))
        starts = [(self.random.getrandbits(OFFSET_BITS), min(POOL, count - done)) for done in range(0, count, POOL)]
        parts, out = [pool[start : start + length] for start, length in starts], room(like)
        return torch.cat(parts, out=out if out is None else out.view(-1)).view(like.shape)

    def spread(self, like: Tensor) -> Tensor:
        """Random signs with magnitudes in [0.25, 1], hardly any two alike."""
        return self.signed(like) * self.signed(like)

    def inward(self, like: Tensor) -> Tensor:
        """A step of up to each entry's own size, towards zero: most domains allow a part of it. Zeros step up."""
        return magnitudes(like).mul_(self.signed(like)).copysign_(wide(0.0 - like))

    def factors(self, like: Tensor, amplitude: float) -> Tensor:
        """1 + amplitude * `signed`, in the tensor's dtype. The rows of a large one overlap, to stay in the cache."""
        strides = dense_strides(like.shape)
        if like.numel() > LARGE:
            strides = tuple(1 + (stride - 1) % OVERLAP for stride in strides)
        extent = LARGE + sum(max(size - 1, 0) * stride for size, stride in zip(like.shape, strides, strict=True))
        pool = _factors(amplitude, 1 << extent.bit_length(), like.dtype.to_real(), like.device)
        return pool.as_strided(like.shape, strides, self.random.randrange(LARGE))

    def by_value(self, values: Sequence[Tensor]) -> Tensors:
        """Like `signed`, but equal values get equal draws, within a tensor and across them."""
        salt = self.random.randrange(1, OFFSETS)
        keys = [(wide(x) + 0.0).view(torch.int64) % (POOL - 3) for x in values]  # 2**20 - 3 is prime.
        return [_pool(key.device)[key + salt] for key in keys]
