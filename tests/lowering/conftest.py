import pytest
import torch


@pytest.fixture(autouse=True)
def _same_start():
    torch.manual_seed(0)
    torch.compiler.reset()  # control-flow operators compile their bodies, and remember earlier shapes
