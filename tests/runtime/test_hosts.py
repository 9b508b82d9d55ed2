"""A module keeps to what its process allows: files, folders and threads. And it can be copied."""

import copy
import ctypes
import json
import os
import pickle
import shutil
import subprocess
import sys

import numpy as np
import onnx
import pytest
import torch
from support import onnx_model

import tilecast
from tilecast.compiler.tuning import Tuning
from tilecast.runtime import machine
from tilecast.runtime.system import cgroups

ONES = np.ones((1, 128), "f")


def scaling(weight, width=128):
    text = f"(float[n, {width}] x) => (float[n, {width}] y) {{ y = MatMul(x, w) }}"
    return onnx_model(text, w=np.eye(width, dtype="f") * weight)


def python(code, folder, **environment):
    command = [sys.executable, "-c", f"import os, numpy as np, tilecast\nif True:{code}"]
    done = subprocess.run(command, cwd=folder, env=os.environ | environment, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout.strip()


@pytest.mark.parametrize("width", [128, 4])
def test_writing_over_a_loaded_file_changes_nothing(width, tmp_path):
    tilecast.compile(scaling(3)).save(tmp_path / "live.tcm")
    tilecast.compile(scaling(5, width)).save(tmp_path / "next.tcm")
    module = tilecast.load(tmp_path / "live.tcm")
    shutil.copyfile(tmp_path / "next.tcm", tmp_path / "live.tcm")
    np.testing.assert_array_equal(module(ONES), 3 * ONES)


def test_no_file_stays_open(tmp_path):
    onnx.save(scaling(2), source := tmp_path / "model.onnx")
    tilecast.compile(source).save(tmp_path / "model.tcm")
    modules = [
        tilecast.load(tmp_path / "model.tcm"),
        tilecast.compile(source),
        tilecast.compile(source, external_parameters=True),
    ]
    assert [module(ONES)[0, 0] for module in modules] == [2, 2, 2]
    with open("/proc/self/maps") as maps:
        assert str(tmp_path) not in maps.read()
    assert not any(str(tmp_path) in os.path.realpath(file.path) for file in os.scandir("/proc/self/fd"))


def test_neither_a_home_nor_a_temporary_folder_is_needed(tmp_path):
    onnx.save(scaling(2), tmp_path / "model.onnx")
    code = """
        import pwd, tempfile
        pwd.getpwuid = {}.__getitem__
        tempfile.tempdir = "/absent"
        for name in [name for name in os.environ if name.startswith(("HOME", "TILECAST", "XDG"))]:
            del os.environ[name]
        print(tilecast.compile("model.onnx")(np.ones((1, 128), "f"))[0, 0], *os.listdir())"""
    assert python(code, tmp_path) == "2.0 model.onnx"


class Counter(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("count", torch.zeros(()))
        self.layer = torch.nn.Linear(64, 64)

    def forward(self, x):
        return {"count": self.count.add_(1) * 1, "y": self.layer(x)}


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))], ids=["copy", "pickle"])
@pytest.mark.parametrize("options", [{}, {"target": "sm_80", "device": "emulator"}], ids=["cpu", "gpu"])
def test_a_copy_goes_on_from_the_present_state(duplicate, options):
    x = torch.ones(8, 64)
    module = tilecast.compile(Counter(), (x,), threads=1, **options)
    assert duplicate(module)(x)["count"] == 1
    first = module(x)
    twin = duplicate(module)
    assert [twin(x)["count"], twin(x)["count"], module(x)["count"]] == [2, 3, 2]
    assert torch.equal(twin(x)["y"], first["y"])
    assert (twin.threads, twin.device) == (1, module.device)


def test_functions_that_are_copied_together_share_their_state():
    program = torch.export.export(Counter(), (torch.ones(8, 64),))
    x = torch.ones(8, 64)
    first, second = pickle.loads(pickle.dumps([*tilecast.compile({"a": program, "b": program}).functions.values()]))
    assert [first(x)["count"], second(x)["count"], second.name] == [1, 2, "b"]


def test_default_threads_follow_torch(monkeypatch):
    monkeypatch.setattr(machine, "available_cores", lambda: 64)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    assert tilecast.compile(scaling(1)).threads == 3
    assert tilecast.compile(scaling(1), threads=5).threads == 5


@pytest.mark.parametrize(("setting", "threads"), [("3", 3), (" 4,2", 4), ("100", 64), ("0", 64), ("many", 64)])
def test_default_threads_follow_openmp(setting, threads, monkeypatch):
    monkeypatch.setattr(machine, "available_cores", lambda: 64)
    monkeypatch.delitem(sys.modules, "torch")
    monkeypatch.setenv("OMP_NUM_THREADS", setting)
    assert machine.checked_threads(None) == threads


def threads_of_a_library(folder):
    tilecast.save_library(tilecast.compile(scaling(1), threads=1), folder / "model.so")
    library = ctypes.CDLL(folder / "model.so")
    library.model_create.restype = ctypes.c_void_p
    before = set(os.listdir("/proc/self/task"))
    instance = library.model_create(0)
    workers = set(os.listdir("/proc/self/task")) - before
    library.model_destroy(ctypes.c_void_p(instance))
    return 1 + len(workers)


CGROUPS = {
    "above": ("0::/pod/job", {"pod/cpu.max": "50000 100000", "pod/job/cpu.max": "max 100000"}),
    "own": ("0::/pod/job", {"pod/cpu.max": "800000 100000", "pod/job/cpu.max": "100000 100000"}),
    "hidden path": ("0::/pod/job", {"cpu.max": "100000 100000"}),
    "version 1": (
        "5:memory:/a\n4:cpu,cpuacct:/b",
        {"cpu/b/cpu.cfs_quota_us": "900", "cpu/b/cpu.cfs_period_us": "1000"},
    ),
}


@pytest.mark.parametrize("case", CGROUPS)
def test_any_cgroup_above_the_process_limits_its_threads(case, tmp_path, monkeypatch):
    memberships, files = CGROUPS[case]
    monkeypatch.setattr(cgroups, "ROOT", tmp_path)
    monkeypatch.setattr(cgroups, "MEMBERSHIPS", tmp_path / "memberships")
    cgroups.MEMBERSHIPS.write_text(memberships + "\n")
    assert machine.available_cores() == len(os.sched_getaffinity(0))
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert machine.available_cores() == threads_of_a_library(tmp_path) == 1


def test_a_library_follows_openmp(tmp_path, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    assert threads_of_a_library(tmp_path) == 1


def test_tuning_outlives_the_cache(tmp_path, monkeypatch):
    monkeypatch.delenv("TILECAST_TUNING_FILE", raising=False)
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "data"))
    monkeypatch.setenv("TILECAST_CACHE_DIR", str(cache := tmp_path / "cache"))
    Tuning({"new": {"rows": 4}, "both": {"rows": 6}}).write()
    cache.mkdir()
    earlier = {"version": 1, "schedules": {"old": {"rows": 2}, "both": {"rows": 8}}}
    (cache / "tuning.json").write_text(json.dumps(earlier))
    whole = {"new": {"rows": 4}, "both": {"rows": 6}, "old": {"rows": 2}}
    assert Tuning.read().schedules == whole
    shutil.rmtree(cache)
    assert Tuning.read().schedules == whole


class Total(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(3, 3)
        self.register_buffer("total", torch.ones(3))

    def forward(self, x):
        self.total += self.layer(x)
        return self.total * 1


@pytest.mark.parametrize("options", [{}, {"target": "sm_80", "device": "emulator"}], ids=["cpu", "gpu"])
def test_two_states_over_one_set_of_weights_run_at_once(options):
    net = Total().requires_grad_(False)
    x = torch.ones(3)
    first = tilecast.compile(net, (x,), **options)
    first(x)
    second = first.with_own_state()
    with first._shared.placement.state.lock:  # As while a call is under way.
        torch.testing.assert_close(second(x), 1 + net.layer(x))
    torch.testing.assert_close(first(x), 1 + 2 * net.layer(x))
    assert second.archive.weights is first.archive.weights
