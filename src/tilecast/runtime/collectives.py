"""Collectives, which torch.distributed runs. A description has a `kind`, a `dtype`, `groups` of ranks, and a `reducer`.

Tensors are flat here: gathering joins the ranks' tensors end to end, and scattering cuts one into equal runs.
"""

import sys
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tilecast.errors import DeviceError
from tilecast.runtime.machine import bytes_at
from tilecast.support import dtypes

Description = Mapping[str, Any]
_REDUCERS = {"sum": "SUM", "product": "PRODUCT", "max": "MAX", "min": "MIN"}
_groups: weakref.WeakKeyDictionary[Any, dict[str, Any]] = weakref.WeakKeyDictionary()  # Those of each world.


def distributed() -> Any:
    library = sys.modules.get("torch.distributed")
    if library is None or not library.is_initialized():
        raise DeviceError("the model has collectives: call torch.distributed.init_process_group first")
    return library


def backends() -> dict[str, str]:
    """Those of the world, by the type of device. Its own name says nothing if it was left to torch to choose."""
    return dict(pair.split(":") for pair in distributed().get_backend_config().split(","))


def _own_group(groups: Sequence[Sequence[int]], device_type: str) -> Any:
    """A world with NCCL alone takes no tensors of the host's, so those get a group with gloo."""
    library = distributed()
    own = next((list(ranks) for ranks in groups if library.get_rank() in ranks), None)
    size = library.get_world_size()
    if own is None or max(map(max, groups)) >= size:
        raise DeviceError(f"the model is for the ranks {groups}, but this is {library.get_rank()} of {size}")
    backend = None if device_type in backends() else "gloo"
    if own == list(range(size)) and backend is None:
        return library.group.WORLD
    made = _groups.setdefault(library.group.WORLD, {})
    key = f"{own} {backend}"
    if key not in made:
        made[key] = library.new_group(own, backend=backend, use_local_synchronization=True)
    return made[key]


def run(description: Description, spans: Sequence[int], bytes_of: Callable[[int, int], Any], device_type: str) -> None:
    """`spans` are the address and the length of the source, and of the target. `bytes_of` wraps one as a tensor."""
    library = distributed()
    group = _own_group(description["groups"], device_type)
    dtype = dtypes.BY_NAME[description["dtype"]]
    if not spans[3]:
        return
    element = getattr(sys.modules["torch"], dtype.numpy_name)
    source, target = (bytes_of(spans[n], spans[n + 1] * dtype.bytes).view(element) for n in (0, 2))
    reducer = getattr(library.ReduceOp, _REDUCERS[description["reducer"]])
    try:
        match description["kind"]:
            case "all_reduce":
                library.all_reduce(target.copy_(source), reducer, group)
            case "all_gather":
                library.all_gather(list(target.chunk(group.size())), source, group)
            case "reduce_scatter":
                library.reduce_scatter(target, list(source.chunk(group.size())), reducer, group)
            case "all_to_all":
                library.all_to_all_single(target, source, group=group)
    except RuntimeError as error:
        raise DeviceError(
            f"{description['kind']} failed on rank {library.get_rank()}; another may have stopped: {error}"
        ) from None


def on_host(descriptions: Sequence[Description], number: int, *spans: int) -> None:
    run(
        descriptions[number],
        spans,
        lambda address, size: sys.modules["torch"].from_numpy(bytes_at(address, size)),
        "cpu",
    )
