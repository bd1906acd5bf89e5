import gc

import pytest
import torch
import torch.ao.quantization.fx._decomposed  # noqa: F401 (defines the quantized operators)

import benchmarks  # noqa: F401 (switches ONNX Runtime's telemetry off, before any test imports it)

pytest.register_assert_rewrite("tests.kit")


def pytest_collection_finish():
    """Collect garbage less often, and skip the objects that imports made. Tracing allocates heavily."""
    gc.freeze()
    gc.set_threshold(50_000)


def pytest_sessionfinish():
    gc.unfreeze()  # or native modules report them as leaks at exit


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def pytest_addoption(parser):
    parser.addoption("--cpu", action="append", default=[], help="a processor of tests/phone to run files on")


@pytest.fixture
def cpus(request):
    """The emulated processors that ``--cpu`` names. With none, files run on this machine alone."""
    return request.config.getoption("--cpu")


@pytest.fixture
def emulated(cpus):
    """The same processors, for a test that has nothing to check without one."""
    return cpus or pytest.skip("needs --cpu")
