import pytest
import torch
from torch.distributed.tensor import Replicate

import gradproof as gp


@pytest.fixture(scope="package", autouse=True)
def _one_launcher():
    """While one block is open, the others start without importing torch again."""
    with gp.sharded(torch.clone, ranks=1, inputs=Replicate(), outputs=Replicate()):
        yield


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)
