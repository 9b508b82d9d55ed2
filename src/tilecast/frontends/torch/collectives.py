"""PyTorch's functional collectives. A process group is compiled in as the ranks that it has now."""

from collections.abc import Sequence

from torch.distributed import distributed_c10d

from tilecast import ops
from tilecast.errors import InputError, UnsupportedError
from tilecast.frontends.program import Converters
from tilecast.ir.expr import Size, as_index
from tilecast.ir.graph.tensors import Tensor
from tilecast.ops import formulas as f


def _groups(name: str) -> list[list[int]]:
    try:
        group = distributed_c10d._resolve_process_group(name) if isinstance(name, str) else name  # type: ignore[attr-defined, arg-type]
    except RuntimeError:
        raise InputError(f"there is no process group '{name}'; start torch.distributed before compiling") from None
    return [distributed_c10d.get_process_group_ranks(group)]


def _reducer(name: str) -> str:
    if name not in ("sum", "avg", "product", "max", "min"):
        raise UnsupportedError(f"the reduction '{name}' is not implemented")
    return name.replace("avg", "sum")


def _averaged(total: Tensor, reduction: str, group: str) -> Tensor:
    count = len(_groups(group)[0])
    return ops.elementwise(lambda v: f.divide(v, ops.as_value(count, v.dtype)), total) if reduction == "avg" else total


def _all_to_all(x: Tensor, received: Sequence[Size], sent: Sequence[Size], group: str) -> Tensor:
    if len({as_index(length) for length in (*received, *sent)}) > 1:
        raise UnsupportedError("only equal shares are implemented")
    return ops.all_to_all(x, 0, 0, _groups(group))


_BY_NAME = {
    "all_reduce": lambda x, how, group: _averaged(ops.all_reduce(x, _reducer(how), _groups(group)), how, group),
    "all_gather_into_tensor": lambda x, count, group: ops.all_gather(x, 0, _groups(group)),
    "reduce_scatter_tensor": lambda x, how, count, group: _averaged(
        ops.reduce_scatter(x, _reducer(how), 0, _groups(group)), how, group
    ),
    "all_to_all_single": _all_to_all,
    "wait_tensor": lambda x: x,
    "_wrap_tensor_autograd": lambda x: x,
}
CONVERTERS = Converters({f"_c10d_functional.{name}": converter for name, converter in _BY_NAME.items()})  # type: ignore[misc]
