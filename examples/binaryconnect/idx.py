"""The IDX files in which MNIST and its look-alikes come: arrays of bytes, plain or gzipped."""

import gzip
import math
import struct
import zlib
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

UNSIGNED_BYTES = b"\0\0\x08"  # A file opens with this, the number of axes, and the length of each.
GZIP = b"\x1f\x8b"


class DataError(ValueError):
    """A file cannot be used. The message names it and says why."""


def find(folder: Path, stem: str, axes: int) -> Path:
    """The file for a stem such as `train-images`, under any of the names that MNIST's mirrors give it."""
    names = [f"{stem}{mark}idx{axes}-ubyte{suffix}" for mark in "-." for suffix in ("", ".gz")]
    for name in names:
        if (folder / name).is_file():
            return folder / name
    raise DataError(f"{folder} has no file {names[0]} or {names[1]}")


def read(path: Path, axes: int) -> NDArray[np.uint8]:
    content = _unpacked(path)
    magic = UNSIGNED_BYTES + bytes([axes])
    header = struct.Struct(f">4x{axes}I")
    if not magic.startswith(content[:4]):
        raise DataError(
            f"{path} is not an IDX file of bytes in {axes} dimensions: "
            f"it starts with {content[:4].hex(' ')}, not {magic.hex(' ')}"
        )
    if len(content) < header.size:
        raise DataError(f"{path} is truncated: it ends after {len(content)} bytes, inside its header")
    shape = header.unpack_from(content)
    promised, found = math.prod(shape), len(content) - header.size
    if found != promised:
        fault = "truncated" if found < promised else "too long"
        raise DataError(f"{path} is {fault}: its header promises {promised:,} bytes of data, but {found:,} follow")
    if not promised:
        raise DataError(f"{path} is empty: its shape is {shape}")
    return np.frombuffer(content, np.uint8, offset=header.size).reshape(shape)


def write(path: Path, array: NDArray[np.uint8]) -> None:
    path.write_bytes(UNSIGNED_BYTES + struct.pack(f">B{array.ndim}I", array.ndim, *array.shape) + array.tobytes())


def _unpacked(path: Path) -> bytes:
    """Goes by the content, since browsers unpack a download and keep its name."""
    try:
        content = path.read_bytes()
        return gzip.decompress(content) if content.startswith(GZIP) else content
    except EOFError:
        raise DataError(f"{path} is truncated: its compressed data ends early") from None
    except (gzip.BadGzipFile, zlib.error) as error:
        raise DataError(f"{path} is damaged: {error}") from None
    except OSError as error:
        raise DataError(f"{path} cannot be read: {error.strerror}") from None
