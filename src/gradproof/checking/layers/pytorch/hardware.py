"""What the pytest plugin needs of torch: devices and dtypes by name, and the global generators."""

import random

import numpy as np
import torch


def is_present(name: str) -> bool:
    device = torch.device(name)
    backend = torch.get_device_module(device)
    return bool(backend.is_available() and (device.index or 0) < backend.device_count())


def gpu_names() -> list[str]:
    return [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]


def seed_generators(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def dtype_named(name: str) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, name)
    return dtype
