import os

import pytest

from tilecast.runtime.machine import cpu_features
from tilecast.targets.cpu import CPUS

os.environ["ORT_DISABLE_TELEMETRY"] = "1"


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    os.environ["TILECAST_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(params=["x86-64-v2", "x86-64-v3", "x86-64-v4"])
def target(request):
    if not cpu_features().issuperset(CPUS[request.param].features):
        pytest.skip(f"this CPU cannot run {request.param}")
    return request.param
