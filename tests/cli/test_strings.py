"""Strings on the command line."""

import numpy as np
import onnx
from support import onnx_model
from support.command_line import command


def test_strings_are_read_printed_saved_and_checked(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = '(string[n] x) => (string[?] y) <string[1] last = {"end"}> { y = Concat <axis = 0> (x, last) }'
    onnx.save(onnx_model(text), "m.onnx")
    np.save("x.npy", np.array(["a\x1b", "é"]))
    assert command("run m.onnx --input @x.npy") == (0, "result[0]: 3xstring=['a\\x1b', 'é', 'end']\n", "")
    assert command("run m.onnx --input @x.npy --output @y.npy")[0] == 0
    assert np.load("y.npy").tolist() == ["a\x1b", "é", "end"]
    assert command("run m.onnx --input @x.npy --expected_output @y.npy")[1] == "all outputs match\n"
    np.save("y.npy", np.array(["a\x1b", "longer", "end"]))
    assert "1 of 3 elements differ" in command("run m.onnx --input @x.npy --expected_output @y.npy")[2]
    assert "must hold strings" in command("run m.onnx --input 2xi64=0")[2]
