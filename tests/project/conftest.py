import logging
import runpy
from unittest import mock

import pytest
import torch

from flydsl import kernels  # noqa: F401  (so that the shipped ops outlast the patch below)
from flydsl.runtime.torch_ops.ops import DEFINITIONS


@pytest.fixture
def run(device, monkeypatch):
    """Runs an example in this process, on `device`, and undoes what it sets up."""
    if device.type == "cpu":
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    monkeypatch.setattr(logging, "basicConfig", lambda **options: None)
    level = logging.getLogger("flydsl").level
    with mock.patch.dict(DEFINITIONS):
        yield lambda path, run_name=None: runpy.run_path(str(path), run_name=run_name)
    logging.getLogger("flydsl").setLevel(level)
