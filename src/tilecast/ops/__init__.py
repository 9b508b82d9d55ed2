"""Tensor operations in the manner of NumPy. Their meaning lives here; front ends only translate names."""

from tilecast.ops.core import (
    arange,
    as_value,
    broadcast_shapes,
    broadcast_to,
    cast,
    elementwise,
    from_sizes,
    full,
    known_values,
    normalize_axis,
    require_rank,
    same_extent,
)
from tilecast.ops.indexing import Selection, advanced, along_axis, gather, scatter, take
from tilecast.ops.linalg import attention, einsum, matmul
from tilecast.ops.quantize import centre, dequantize, quantize
from tilecast.ops.reductions import (
    arg_extreme,
    batch_norm,
    cumulative,
    group_norm,
    layer_norm,
    log_softmax,
    log_sum_exp,
    mean,
    moments,
    per_channel,
    reduce,
    rms_norm,
    softmax,
    variance,
    vector_norm,
)
from tilecast.ops.resize import Sampling, resize_axis
from tilecast.ops.sampling import grid_sample
from tilecast.ops.sorting import sort
from tilecast.ops.views import (
    concatenate,
    diagonal,
    flatten,
    narrow,
    pad,
    pick,
    replaced,
    reshape,
    slice_axis,
    sliding_windows,
    split,
    split_evenly,
    squeeze,
    stack,
    swap_axes,
    tile,
    transpose,
    triangle,
    unsqueeze,
    update_slice,
)
from tilecast.ops.windows import (
    Window,
    adaptive_average_pool,
    average_pool,
    convolution,
    max_pool,
    max_pool_positions,
    overlap_add,
    transposed_convolution,
)
