import gc
import os

import pytest
from hypothesis import HealthCheck, settings

from restride.cli.bench.timing import compile_at_once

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
    """One for the whole run, so that no two of xdist's workers compile the same kernel."""
    own = tmp_path_factory.getbasetemp()
    os.environ["RESTRIDE_CACHE_DIR"] = str((own.parent if "PYTEST_XDIST_WORKER" in os.environ else own) / "kernels")


@pytest.fixture(scope="session", autouse=True)
def best_kernels_at_once(private_cache):
    compile_at_once()


def pytest_collection_finish():
    # Collecting imports torch and much else, which every full collection of garbage would walk again.
    gc.freeze()


@pytest.fixture(params=CPU_LEVELS)
def cpu_level(request):
    with configured(level=request.param):
        yield request.param
