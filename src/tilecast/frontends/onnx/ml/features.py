"""Operations that prepare numeric features."""

from functools import partial

import numpy as np

from tilecast import ops
from tilecast.errors import InputError
from tilecast.frontends.onnx.ml import scores
from tilecast.frontends.onnx.ml.scores import NOTHING
from tilecast.frontends.onnx.operators import one_of
from tilecast.frontends.onnx.values import Strings, codes_of
from tilecast.frontends.program import Converters
from tilecast.ir.expr import Expr, index
from tilecast.ir.graph.recording import require
from tilecast.ir.graph.tensors import Constant, Tensor
from tilecast.ops import formulas as f
from tilecast.runtime.arrays import Array
from tilecast.support.dtypes import F32, F64, DType

CONVERTERS = Converters(Binarizer=lambda x, threshold=0.0: ops.elementwise(partial(_is_above, threshold), x))


def _working_type(x: Tensor | Expr) -> DType:
    return F64 if x.dtype is F64 else F32


def _is_above(threshold: float, x: Expr) -> Expr:
    return (x.to(_working_type(x)) > threshold).to(x.dtype)


def _per_feature(x: Tensor, numbers: Array, name: str) -> Tensor:
    """One number may serve all features."""
    if not x.rank or not len(numbers):
        raise InputError(f"it needs '{name}', and an input with a dimension")
    if len(numbers) > 1:
        require(
            x.shape[-1].eq(len(numbers)), f"'{name}' is for {len(numbers)} features, but a row has {{}}", x.shape[-1]
        )
    return Constant(numbers.astype(x.dtype.numpy))


@CONVERTERS.of("Scaler")
def _scaler(x: Tensor, offset: Array = NOTHING, scale: Array = NOTHING) -> Tensor:
    x = ops.cast(x, _working_type(x))
    parameters = _per_feature(x, offset, "offset"), _per_feature(x, scale, "scale")
    return ops.elementwise(lambda v, centre, factor: ((v - centre) * factor).to(F32), x, *parameters)


@CONVERTERS.of("Imputer")
def _imputer(
    x: Tensor,
    imputed_value_floats: Array = NOTHING,
    imputed_value_int64s: Array = NOTHING,
    replaced_value_float: float = 0,
    replaced_value_int64: int = 0,
) -> Tensor:
    if x.dtype.is_float:
        fills = _per_feature(x, imputed_value_floats, "imputed_value_floats")
    else:
        fills = _per_feature(x, imputed_value_int64s, "imputed_value_int64s")
    missing = replaced_value_float if x.dtype.is_float else replaced_value_int64
    return ops.elementwise(
        lambda v, fill: f.select(f.is_nan(v) if np.isnan(missing) else v.eq(missing), fill, v), x, fills
    )


@CONVERTERS.of("Normalizer")
def _normalizer(x: Tensor, norm: str = "MAX") -> Tensor:
    """MAX divides by the greatest entry, whatever its sign. A row whose norm is 0 stays."""
    rows = scores.as_rows(x)
    if one_of(norm, ("MAX", "L1", "L2"), "norm") == "MAX":
        norms = ops.reduce("max", rows, [1], keepdims=True)
    else:
        norms = ops.vector_norm(rows, 1 if norm == "L1" else 2, [1], keepdims=True)
    return ops.reshape(ops.elementwise(lambda v, by: v / f.select(by.eq(0), 1, by), rows, norms), x.shape)


@CONVERTERS.of("ArrayFeatureExtractor")
def _extract(x: Tensor | Strings, indices: Tensor) -> Tensor | Strings:
    rows = ops.unsqueeze(codes_of(x), 0) if codes_of(x).rank == 1 else codes_of(x)
    columns = ops.take(rows, ops.reshape(indices, [-1]), -1, negative_wraps=False)
    return Strings(columns) if isinstance(x, Strings) else columns


@CONVERTERS.of("FeatureVectorizer")
def _join(*parts: Tensor, inputdimensions: Array = NOTHING) -> Tensor:
    """Each part is cut or padded to its width."""
    scores.require_count(inputdimensions, len(parts), "inputdimensions")
    rows = [ops.reshape(x, [x.shape[0], index.product(x.shape[1:])] if x.rank > 1 else [1, x.size]) for x in parts]
    pairs = zip(rows, inputdimensions.tolist(), strict=True)
    return ops.concatenate([ops.pad(ops.cast(x, F32), [(0, 0), (0, width - x.shape[1])]) for x, width in pairs], 1)
