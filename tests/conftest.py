import pytest
import torch

pytest.register_assert_rewrite("tests.kit")


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)
