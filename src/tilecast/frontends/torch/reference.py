"""An exported program's values as torch computes them, for `tilecast run --compare`."""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, InputSpec, SymIntArgument
from torch.fx import Interpreter, Node

from tilecast.errors import UnsupportedError
from tilecast.runtime.arrays import Array, numpy_to_torch, torch_to_numpy


class _Recorder(Interpreter):
    def __init__(self, program: ExportedProgram, names: Collection[str]) -> None:
        super().__init__(program.graph_module)
        self.values: dict[str, Array] = {}
        self._names = set(names)
        self.extra_traceback = False

    def run_node(self, n: Node) -> Any:
        value = super().run_node(n)
        if n.name in self._names:  # A copy, since a later op may work in place.
            self.values[n.name] = torch_to_numpy(value).copy() if isinstance(value, torch.Tensor) else np.asarray(value)
        return value


def evaluate(program: ExportedProgram, inputs: Sequence[Array], names: Sequence[str]) -> tuple[str, dict[str, Array]]:
    """`program` is the one that was translated, so it calls only ops that have a converter, and none that does I/O."""
    given = (numpy_to_torch(x.copy()) for x in inputs)
    stored = {**program.state_dict, **program.constants}

    def argument(spec: InputSpec) -> Any:
        if spec.kind != InputKind.USER_INPUT:
            return stored[str(spec.target)]
        if isinstance(spec.arg, SymIntArgument):
            return next(given).shape[1]
        return spec.arg.value if hasattr(spec.arg, "value") else next(given)

    recorder = _Recorder(program, names)
    try:
        with torch.no_grad():
            recorder.run(*map(argument, program.graph_signature.input_specs), enable_io_processing=False)
    except Exception as error:  # Its kernels raise all kinds.
        raise UnsupportedError(f"torch could not run the program: {error}") from None
    return "PyTorch", recorder.values
