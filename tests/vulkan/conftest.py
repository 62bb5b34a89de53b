import pytest

import restride.vulkan
from restride.backends.vulkan.device import open_device

from support.tools import require


@pytest.fixture(scope="session")
def device():
    require(restride.vulkan.adapter_names(), "needs wgpu and a Vulkan driver, such as Debian's mesa-vulkan-drivers")
    return open_device()
