"""Files appear whole or not at all, and processes share one cache of bounded size."""

import os
import resource
import signal
import subprocess
import sys
from concurrent.futures import Future
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import onnx
import pytest
from support import onnx_model

import tilecast
from tilecast.codegen.llvm import workers
from tilecast.codegen.llvm.objects import cached_object
from tilecast.support import cache, files
from tilecast.targets.cpu import host_cpu

MODEL = "(float[n, 64] x) => (float[n, 64] y) { p = MatMul(x, w) y = Relu(p) }"


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TILECAST_CACHE_DIR", str(tmp_path / "cache"))
    onnx.save(onnx_model(MODEL, w=2 * np.eye(64, dtype="f")), "model.onnx")
    return tmp_path


def doubles(module):
    return (module(np.ones((3, 64), "f")) == 2).all()


@contextmanager
def room_for(size):
    """Writes fail part of the way, as on a full disk."""
    usual = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, usual[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, usual)


@pytest.mark.parametrize("has_nameless_files", [True, False])
def test_a_full_disk_keeps_the_earlier_file(folder, has_nameless_files, monkeypatch):
    if not has_nameless_files:
        monkeypatch.setattr(files, "_nameless_file", lambda _: None)
    workers.translate("").result()
    files.write_text("model.tcm", "earlier")
    host_cpu()  # Its entry in the cache is small enough to fit.
    earlier = set(filter(Path.is_file, folder.rglob("*")))
    with room_for(100), pytest.raises(tilecast.InputError, match=r"cannot write model\.tcm: File too large"):
        module = tilecast.compile("model.onnx")
        module.save("model.tcm")
    assert doubles(module)
    assert (folder / "model.tcm").read_text() == "earlier"
    assert set(filter(Path.is_file, folder.rglob("*"))) == earlier


def test_a_process_killed_as_it_writes_leaves_nothing(tmp_path):
    (tmp_path / "file").write_text("earlier")
    code = "import os, tilecast.support.files as f\n"
    code += "with f.replacing('file') as x: x.write(bytes(99999)); os.kill(os.getpid(), 9)"
    assert subprocess.run([sys.executable, "-c", code], cwd=tmp_path).returncode == -signal.SIGKILL
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"file": "earlier"}


def test_a_private_file_stays_private_and_a_link_stays_a_link(tmp_path):
    (tmp_path / "file").touch(0o600)
    (tmp_path / "link").symlink_to("file")
    files.write_text(tmp_path / "link", "new")
    assert ((tmp_path / "file").read_text(), (tmp_path / "file").stat().st_mode & 0o777) == ("new", 0o600)


def test_processes_share_a_cache_while_one_empties_it(folder):
    code = """if True:
        import numpy, tilecast
        for _ in range(5):
            assert (tilecast.compile("model.onnx")(numpy.ones((3, 64), "f")) == 2).all()"""
    processes = [
        subprocess.Popen([sys.executable, "-c", code], env=os.environ | {"TILECAST_CACHE_MIB": limit})
        for limit in ("1024", "1024", "0")
    ]
    assert [process.wait(120) for process in processes] == [0, 0, 0]
    assert doubles(tilecast.compile("model.onnx"))
    assert not list(folder.rglob(".*"))


def test_the_cache_keeps_to_its_limit_and_to_what_is_in_use(folder, monkeypatch):
    translated = []

    def translate(text, *_):
        translated.append(text)
        (done := Future()).set_result(bytes(2**16))
        return done

    monkeypatch.setattr(workers, "translate", translate)
    monkeypatch.setenv("TILECAST_CACHE_MIB", "1")
    (folder / "cache" / "objects").mkdir(parents=True)
    strangers = [folder / "cache" / name for name in ("tuning.json", "objects/notes.entry", f"objects/{'0' * 32}")]
    for path in strangers:
        path.touch()
    for n in range(100):
        for key in (str(n), "in use"):
            cached_object(key, lambda key=key: key)()
        sizes = [path.stat().st_size for path in (folder / "cache" / "objects").iterdir()]
        assert sum(sizes) <= 2**20
    assert sum(sizes) > 2**19 and translated.count("in use") == 1
    assert all(path.exists() for path in strangers)
    with cache.writing_entry(large := cache.entry_path("models", "large")):
        large.write_bytes(bytes(2**21))
    cached_object("in use", lambda: "in use")()
    assert large.exists() and translated.count("in use") == 1
    monkeypatch.setenv("TILECAST_CACHE_MIB", "plenty")
    with pytest.raises(tilecast.InputError, match="TILECAST_CACHE_MIB must be a whole number"):
        cached_object("new", str)()
