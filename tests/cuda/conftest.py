import pytest
import torch

from support.gpu.arrays import fake_cupy
from support.gpu.driver import installed


def pytest_runtest_setup(item):
    if item.get_closest_marker("hardware") and not torch.cuda.is_available():
        pytest.skip("needs an NVIDIA GPU, and a torch that is built for CUDA")


@pytest.fixture(params=["emulated", pytest.param("hardware", marks=pytest.mark.hardware)])
def is_real(request):
    return request.param == "hardware"


@pytest.fixture
def emulated():
    """A stand-in for CuPy on the emulator. Its `driver` is the mock one."""
    with installed() as driver, fake_cupy(driver) as cupy:
        yield cupy


@pytest.fixture
def gpu(is_real, request):
    """A stand-in for CuPy, on the emulator and then on a real GPU."""
    if is_real:
        with fake_cupy() as cupy:
            yield cupy
    else:
        yield request.getfixturevalue("emulated")
