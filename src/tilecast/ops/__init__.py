"""Tensor operations in the manner of NumPy. Their meaning lives here; front ends only translate names."""

from tilecast.ops.casts import saturating_cast
from tilecast.ops.collectives import all_gather, all_reduce, all_to_all, reduce_scatter
from tilecast.ops.control import branch, loop, opaque, scan, truth
from tilecast.ops.core import (
    arange,
    as_value,
    broadcast_shapes,
    broadcast_to,
    cast,
    checked_shape,
    elements_of,
    elementwise,
    evaluated,
    from_sizes,
    full,
    known_values,
    normalize_axis,
    read_size,
    reinterpret,
    require_all,
    require_divisor,
    require_rank,
    same_extent,
    sizes_in,
)
from tilecast.ops.folds import computed_together, fold, running
from tilecast.ops.fourier import fft, inverse_real_fft
from tilecast.ops.indexing import Selection, advanced, along_axis, gather, overwrite, scatter, scatter_mean, take
from tilecast.ops.linalg import attention, attention_scores, contract, einsum, grouped_matmul, matmul
from tilecast.ops.quantize import centre, dequantize, quantize
from tilecast.ops.random import normal, philox_bits, threefry_bits, uniform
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
from tilecast.ops.sampling import affine_grid, deformable_convolution, grid_sample, roi_align
from tilecast.ops.searching import search_sorted
from tilecast.ops.selection import coordinates, nonzero, suppress_non_maxima, true_positions, unique
from tilecast.ops.sorting import order, permuted, sort, total_order
from tilecast.ops.views import (
    as_complex,
    as_real,
    concatenate,
    diagonal,
    flatten,
    move_axis,
    narrow,
    pad,
    padded_element,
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
