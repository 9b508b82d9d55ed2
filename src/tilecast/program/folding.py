"""Looking at a constant's values before the module's weights are made."""

import numpy as np

from tilecast.ir.graph import Graph
from tilecast.ir.graph.tensors import Constant, Tensor
from tilecast.program.cpu_build import cpu_backend
from tilecast.program.dispatches import Dispatcher
from tilecast.program.memory import lay_out
from tilecast.program.weights import RecipeBuild
from tilecast.runtime.arrays import Array
from tilecast.targets.cpu import Cpu

_SAMPLES = 256
_LEAST_ZEROS = 0.3


def values_if_sparse(tensor: Tensor, host: Cpu) -> Array | None:
    """A constant's elements as they are stored, unless a sample shows that its source has few zeros."""
    graph = Graph((), (tensor,))
    sources = [x.array for x in graph.tensors if isinstance(x, Constant) and x.array.size]
    if not sources:
        return None
    largest = max(sources, key=np.size)
    if np.mean(largest.flat[np.random.default_rng(0).integers(largest.size, size=_SAMPLES)] == 0) < _LEAST_ZEROS:
        return None
    if isinstance(tensor, Constant):
        return tensor.array.reshape(-1)
    dispatcher = Dispatcher(cpu_backend(host, ()), host, lambda kernel: kernel.candidates[0], lambda _: None)
    dispatcher.routine("fold", graph)
    build = RecipeBuild(lay_out([dispatcher.stored_as(tensor)]), dispatcher.setup, host, lambda: None)
    return np.ndarray(tensor.size.value, tensor.dtype.numpy, build.finish().make(build.arrays))
