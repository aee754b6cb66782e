"""Operators on 3 by 3 patches of an image."""

import torch
import torch.nn.functional as F
from torch import float32

from tests.corpus.unseen3.pairs import Witness, draw, sized
from tests.corpus.unseen5.pairs import uniform
from tests.corpus.unseen6.pairs import fused

STEP = 32


def patches(x):
    return F.unfold(x[:, None], 3, padding=1)


def unpatch(columns, x):
    return F.fold(columns, x.shape[1:], 3, padding=1)[:, 0]


def modulated_blur(x, gate):
    """Each pixel averages its patch, after a gate has scaled every pixel."""
    sized("N H W, N H W", x, gate)
    return patches(x * gate.sigmoid()).mean(1).view(x.shape)


@fused(
    "stepped-blur/first-step-cotangent-reused",
    modulated_blur,
    args=lambda: draw(float32, (2, 5, 6), (2, 5, 6)),
    shapes="N H W, N H W",
    wrong=(0, 1),
    kind="dormant: size (mmcv #565 and #1169, cause inferred)",
    why="Images are unfolded 32 at a time, and every step reads the cotangent of the first 32.",
    witness=Witness(lambda: draw(float32, (64, 3, 4), (64, 3, 4))),
)
def _(faulty, dy, x, gate):
    steps = []
    for start in range(0, len(x), STEP):
        count, offset = min(STEP, len(x) - start), 0 if faulty else start
        steps.append(unpatch(dy[offset : offset + count].reshape(count, 1, -1).expand(-1, 9, -1) / 9, x))
    dgated = torch.cat(steps)
    return dgated * gate.sigmoid(), dgated * x * gate.sigmoid() * (-gate).sigmoid()


def similarity_parts(x, y):
    """For each patch: both means, both deviations, and each factor of the similarity with its denominator."""
    x, y = patches(x.double()), patches(y.double())
    mean_x, mean_y = x.mean(1, keepdim=True), y.mean(1, keepdim=True)
    x, y = x - mean_x, y - mean_y
    power, spread = mean_x**2 + mean_y**2 + 1e-4, (x**2 + y**2).mean(1, keepdim=True) + 9e-4
    light, contrast = (2 * mean_x * mean_y + 1e-4) / power, (2 * (x * y).mean(1, keepdim=True) + 9e-4) / spread
    return mean_x, mean_y, x, y, light, power, contrast, spread


def ssim_map(x, y):
    sized("N H W, N H W", x, y)
    *_, light, _, contrast, _ = similarity_parts(x, y)
    return (light * contrast).view(x.shape).to(x.dtype)


def as_if_contiguous(x):
    """What a kernel that ignores strides reads, wrapping round where it would leave the storage."""
    held = x.untyped_storage().nbytes() // x.element_size() - x.storage_offset()
    return x.as_strided((held,), (1,))[torch.arange(x.numel()) % held].view(x.shape)


def permuted_images():
    return torch.rand(7, 6, 2).permute(2, 1, 0).requires_grad_(), torch.rand(2, 6, 7)


@fused(
    "ssim/saved-image-read-as-contiguous",
    ssim_map,
    args=lambda: (uniform(float32, (2, 6, 7), 0, 1), torch.rand(2, 6, 7)),
    shapes="N H W, N H W",
    wrong=(0,),
    kind="dormant: layout (optimized-fused-ssim #1, cause inferred)",
    why="The forward pass works on a contiguous copy, but the backward kernel gets the image with its own strides.",
    witness=Witness(permuted_images),
)
def _(faulty, dy, x, y):
    image = as_if_contiguous(x) if faulty else x
    mean_x, mean_y, dev_x, dev_y, light, power, contrast, spread = similarity_parts(image, y)
    g = dy.reshape(len(x), 1, -1).double() * 2 / 9

    def towards(mean, dev, other_mean, other_dev):
        slope = contrast * (other_mean - light * mean) / power + light * (other_dev - contrast * dev) / spread
        return unpatch(g * slope, x)

    return towards(mean_x, dev_x, mean_y, dev_y), towards(mean_y, dev_y, mean_x, dev_x)
