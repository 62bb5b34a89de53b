import os

import pytest
from hypothesis import HealthCheck, settings

from support.configure import CPU_LEVELS, configured

# RESTRIDE_TEST_EXAMPLES turns the quick, seeded run into a long one with fresh examples.
_examples = os.environ.get("RESTRIDE_TEST_EXAMPLES")
settings.register_profile(
    "restride",
    max_examples=int(_examples or 100),
    derandomize=not _examples,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("restride")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["RESTRIDE_CACHE_DIR"] = str(tmp_path_factory.mktemp("kernels"))


@pytest.fixture(params=CPU_LEVELS)
def cpu_level(request):
    with configured(level=request.param):
        yield request.param
