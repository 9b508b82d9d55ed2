import math
import os
import random
from collections import defaultdict

import pytest

from tilecast.runtime.gpu import present_devices
from tilecast.runtime.machine import cpu_features
from tilecast.targets.cpu import CPUS
from tilecast.targets.gpu import GPUS

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
# Some test files run themselves as scripts, and import `support` there too.
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), os.path.dirname(__file__)]))


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Of a sampled test's cases, a seeded quarter is quick. The others are slow."""
    cases = defaultdict(list)
    for item in items:
        if item.get_closest_marker("sampled") and not any(map(item.get_closest_marker, ("gpu", "slow"))):
            cases[item.nodeid.partition("[")[0]].append(item)
    for test, own in cases.items():
        for item in random.Random(test).sample(own, len(own) - math.ceil(len(own) / 4)):
            item.add_marker(pytest.mark.slow)


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    os.environ["TILECAST_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))
    os.environ["TILECAST_TUNING_FILE"] = str(tmp_path_factory.mktemp("tuning") / "tuning.json")


@pytest.fixture(params=["x86-64-v2", "x86-64-v3", "x86-64-v4"])
def target(request):
    if not cpu_features().issuperset(CPUS[request.param].features):
        pytest.skip(f"this CPU cannot run {request.param}")
    return request.param


def on_hardware(target):
    return pytest.param((target, None), marks=pytest.mark.gpu, id=f"{target}-on-a-gpu")


def emulated(*chips, slow=()):
    return [
        pytest.param((chip, "emulator"), id=chip, marks=[pytest.mark.slow] if chip in slow else []) for chip in chips
    ]


def gpu_options(request):
    target, device = request.param
    if device is None:
        request.getfixturevalue("cuda")
    return {"target": target, "device": device}


@pytest.fixture(scope="session")
def cuda():
    if "cuda:0" not in present_devices():
        pytest.skip("there is no NVIDIA GPU")


@pytest.fixture(
    params=[*emulated("sm_80", "sm_90a", "gfx950", "gfx1100", slow=["gfx1100"]), *map(on_hardware, ("cuda", "sm_80"))]
)
def gpu(request):
    """Options of `compile`, for one chip of each kind."""
    return gpu_options(request)


@pytest.fixture(params=[*emulated("sm_80", "sm_90a"), *map(on_hardware, ("cuda", "sm_80"))])
def nvidia(request):
    return gpu_options(request)


@pytest.fixture(params=[*emulated(*GPUS), on_hardware("cuda")])
def every_gpu(request):
    return gpu_options(request)


@pytest.fixture(params=[*emulated("sm_90a", "gfx950"), on_hardware("cuda")])
def two_gpus(request):
    """One chip of each vendor."""
    return gpu_options(request)
