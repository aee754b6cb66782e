"""A folder of MNIST-format files as training, validation and test images."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from . import idx
from .idx import DataError
from .network import Array

VALIDATION_SHARE = 6  # One training image in six is held out: 10,000 of MNIST's 60,000, as in the paper.
SPLIT_SEED = 0  # Every run gets the same split. It is random because some files are sorted by label.


class Split(NamedTuple):
    images: Array  # A row of pixels in [0, 1] for each image. Batch norm makes centring needless.
    labels: Array


class Data(NamedTuple):
    """All that training may see: the test images are loaded apart."""

    train: Split
    validation: Split

    @property
    def pixels(self) -> int:
        return int(self.train.images.shape[1])

    @property
    def classes(self) -> int:
        return int(max(split.labels.max() for split in self)) + 1


def load_training(folder: Path) -> Data:
    images, labels = _read(folder, "train")
    if len(labels) < VALIDATION_SHARE:
        raise DataError(f"{folder} has {len(labels)} training images, too few to hold some out for validation")
    order = np.random.default_rng(SPLIT_SEED).permutation(len(labels))
    held_out, kept = np.split(order, [len(order) // VALIDATION_SHARE])
    return Data(_scaled(images[kept], labels[kept]), _scaled(images[held_out], labels[held_out]))


def load_test(folder: Path, data: Data) -> Split:
    test = _scaled(*_read(folder, "t10k"))
    if test.images.shape[1] != data.pixels:
        raise DataError(f"{folder}: the test images have {test.images.shape[1]} pixels, the others {data.pixels}")
    if test.labels.max() >= data.classes:
        raise DataError(
            f"{folder}: a test label is {test.labels.max()}, but no training label passes {data.classes - 1}"
        )
    return test


def _read(folder: Path, part: str) -> tuple[Array, Array]:
    image_file, label_file = idx.find(folder, f"{part}-images", 3), idx.find(folder, f"{part}-labels", 1)
    images, labels = idx.read(image_file, 3), idx.read(label_file, 1)
    if len(images) != len(labels):
        raise DataError(f"{image_file} has {len(images):,} images, but {label_file.name} has {len(labels):,} labels")
    return images, labels


def _scaled(images: Array, labels: Array) -> Split:
    return Split(images.reshape(len(images), -1) / np.float32(255), labels.astype(np.int64))
