"""What the back ends of all GPUs share: their passes and their kernels."""

from collections.abc import Collection, Iterator
from functools import partial

from tilecast.backends.settings import Settings
from tilecast.kernels.gpu import match_kernel, sparse_candidates
from tilecast.kernels.gpu.base import Permissions
from tilecast.passes.attention import fuse_attention
from tilecast.passes.check_result import add_check_result
from tilecast.passes.fuse import fuse
from tilecast.passes.integer_products import quantize_products, use_integer_products
from tilecast.passes.join_results import join_results
from tilecast.passes.keep_encoded import keep_encoded
from tilecast.passes.lay_out_weights import WeightPolicy, lay_out_weights
from tilecast.passes.layout import choose_layouts
from tilecast.passes.merge_siblings import merge_siblings
from tilecast.passes.narrow_operands import convert_operands, for_matrix_units
from tilecast.passes.narrow_storage import store_narrow
from tilecast.passes.outputs import own_outputs
from tilecast.passes.quick_gates import use_quick_gates
from tilecast.passes.read_through_tables import read_through_tables
from tilecast.passes.simplify import simplify
from tilecast.passes.split_contractions import split_contractions
from tilecast.passes.split_reductions import split_reductions
from tilecast.program.backend import Backend, Pass
from tilecast.program.gpu_build import GpuBuild
from tilecast.support.dtypes import BF16, F16, F32, I8, TF32, DType
from tilecast.targets.gpu import Gpu


def _deepest_head(gpu: Gpu, rounding: DType | None, dtypes: Collection[DType]) -> int:
    """A block's queries and a few steps' keys and values must fit shared memory."""
    stored = {rounding if rounding and dtype is F32 else dtype for dtype in dtypes}
    item_bytes = stored.pop().bytes if len(stored) == 1 else 4
    return min(gpu.shared_bytes // 256, 512) // item_bytes // 32 * 32


def _passes(gpu: Gpu, settings: Settings) -> Iterator[Pass]:
    if settings.precision == "int8":
        yield quantize_products
    yield partial(use_integer_products, data_type=I8)
    yield simplify
    yield keep_encoded
    yield partial(split_contractions, gpu=gpu, rounds_operands=settings.rounding in (BF16, F16))
    yield fuse
    yield partial(fuse_attention, deepest_head=partial(_deepest_head, gpu, settings.rounding))
    yield store_narrow
    yield merge_siblings
    yield partial(split_reductions, splits_contractions=True)
    yield partial(read_through_tables, rounds_operands=settings.rounding is not None)
    yield partial(convert_operands, rounding=settings.rounding, conversions=for_matrix_units)
    yield use_quick_gates
    yield partial(choose_layouts, pads_channels=True)
    yield partial(lay_out_weights, policy=WeightPolicy(settings.encoding, settings.functions > 1, matches_data=True))
    yield own_outputs
    yield join_results
    yield add_check_result


def gpu_backend(build: type[GpuBuild], gpu: Gpu, settings: Settings) -> Backend:
    permissions = Permissions(tf32=settings.rounding is TF32, dma=settings.dma)
    return Backend(
        list(_passes(gpu, settings)),
        partial(match_kernel, gpu, permissions),
        partial(build, gpu),
        partial(sparse_candidates, gpu, permissions),
    )
