"""The built wheel, used away from the checkout."""

import os
import subprocess
import sys

from support.paths import TESTS

ROOT = TESTS.parent


def test_the_wheel_runs_the_demo(tmp_path):
    def run(*command):
        environment = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
        return subprocess.run(command, cwd=tmp_path, env=environment, check=True, capture_output=True, text=True).stdout

    run(
        sys.executable,
        "-m",
        "pip",
        "install",
        "--no-deps",
        "--no-build-isolation",
        "--no-index",
        "--target",
        "site",
        ROOT,
    )
    assert run(sys.executable, "-c", "import tilecast; print(tilecast.__file__)").startswith(str(tmp_path))
    run(sys.executable, ROOT / "examples" / "make_model.py", ".")
    command = tmp_path / "site" / "bin" / "tilecast"
    assert (
        run(command, "run", "model.onnx", "--input=@input.npy", "--expected_output=@expected.npy")
        == "all outputs match\n"
    )
