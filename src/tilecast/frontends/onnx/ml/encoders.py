"""Operations that look keys up, and those on maps."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tilecast import ops
from tilecast.errors import InputError, UnsupportedError
from tilecast.frontends.onnx.ml import scores
from tilecast.frontends.onnx.ml.scores import NOTHING
from tilecast.frontends.onnx.operators import one_of
from tilecast.frontends.onnx.values import Map, Strings, Vocabulary, ZippedMaps, codes_of, text_of
from tilecast.frontends.program import Converters
from tilecast.ir.expr import const
from tilecast.ir.expr.scalar import clamp, in_range, select
from tilecast.ir.graph.recording import compute
from tilecast.ir.graph.tensors import Constant, Tensor
from tilecast.ops.searching import looked_up
from tilecast.runtime.arrays import Array
from tilecast.support.dtypes import F32, I64, INDEX

CONVERTERS = Converters()
_UNUSED = "_Unused"


def _array(constant: Tensor | Strings) -> Array:
    codes = codes_of(constant)
    assert isinstance(codes, Constant)
    return codes.array.reshape(-1)


def _listed(vocabulary: Vocabulary, strings: Sequence[bytes | str], *numbers: Array) -> Tensor | Strings:
    """Whichever of these lists a node has."""
    given = [Constant(each) for each in numbers if len(each)]
    if len(given) + bool(strings) != 1:
        raise InputError("it must list its keys, and any values, in exactly one type")
    return Strings(Constant(vocabulary.codes(strings))) if strings else given[0]


def _require_like(x: Tensor | Strings, keys: Tensor | Strings) -> None:
    if isinstance(x, Strings) != isinstance(keys, Strings) or codes_of(x).dtype is not codes_of(keys).dtype:
        raise InputError("its keys must be of the type of its input")


def _mapped(x: Tensor | Strings, keys: Tensor | Strings, values: Tensor | Strings, default: Any) -> Tensor | Strings:
    _require_like(x, keys)
    scores.require_count(_array(values), len(_array(keys)), "values")
    found = looked_up(codes_of(x), _array(keys), _array(values), default)
    return Strings(found) if isinstance(values, Strings) else found


@CONVERTERS.of("CategoryMapper")
def _category_mapper(
    x: Tensor | Strings,
    cats_int64s: Array = NOTHING,
    cats_strings: Sequence[bytes] = (),
    default_int64: int = -1,
    default_string: str = _UNUSED,
    *,
    vocabulary: Vocabulary,
) -> Tensor | Strings:
    """The last of equal keys counts."""
    strings = _listed(vocabulary, cats_strings[::-1])
    numbers = _listed(vocabulary, (), cats_int64s[::-1])
    if isinstance(x, Strings):
        return _mapped(x, strings, numbers, default_int64)
    return _mapped(x, numbers, strings, vocabulary.codes([default_string])[0])


@CONVERTERS.of("LabelEncoder")
def _label_encoder(
    x: Tensor | Strings,
    classes_strings: Sequence[bytes] = (),
    keys_floats: Array = NOTHING,
    keys_int64s: Array = NOTHING,
    keys_strings: Sequence[bytes] = (),
    keys_tensor: Tensor | Strings | None = None,
    values_floats: Array = NOTHING,
    values_int64s: Array = NOTHING,
    values_strings: Sequence[bytes] = (),
    values_tensor: Tensor | Strings | None = None,
    default_float: float = -0.0,
    default_int64: int = -1,
    default_string: str = _UNUSED,
    default_tensor: Tensor | Strings | None = None,
    *,
    vocabulary: Vocabulary,
) -> Tensor | Strings:
    if classes_strings:  # As in opset 1.
        numbers = np.arange(len(classes_strings))
        return _category_mapper(x, numbers, classes_strings, default_int64, default_string, vocabulary=vocabulary)
    keys = keys_tensor or _listed(vocabulary, keys_strings, keys_floats, keys_int64s)
    values = values_tensor or _listed(vocabulary, values_strings, values_floats, values_int64s)
    if default_tensor is not None:
        scores.require_count(_array(default_tensor), 1, "default_tensor")
        if isinstance(default_tensor, Strings) != isinstance(values, Strings):
            raise InputError("its default must be of the type of its values")
        return _mapped(x, keys, values, _array(default_tensor)[0])
    if isinstance(values, Strings):
        return _mapped(x, keys, values, vocabulary.codes([default_string])[0])
    return _mapped(x, keys, values, default_float if values.dtype.is_float else default_int64)


@CONVERTERS.of("OneHotEncoder")
def _one_hot_encoder(
    x: Tensor | Strings,
    cats_int64s: Array = NOTHING,
    cats_strings: Sequence[bytes] = (),
    zeros: int = 1,
    *,
    vocabulary: Vocabulary,
) -> Tensor:
    """The last of equal categories counts."""
    categories = _listed(vocabulary, cats_strings, cats_int64s)
    x = x if isinstance(x, Strings) else ops.cast(x, I64)
    _require_like(x, categories)
    keys = _array(categories)
    places = looked_up(codes_of(x), keys[::-1], np.arange(len(keys), dtype=np.int32)[::-1], -1)
    if not zeros:
        ops.require_all(ops.elementwise(lambda place: place >= 0, places), "a value is in none of its categories")
    return compute([*places.shape, len(keys)], lambda *i: places[i[:-1]].eq(i[-1].to(places.dtype)).to(F32))


@CONVERTERS.of("ZipMap")
def _zip_map(x: Tensor, classlabels_int64s: Array = NOTHING, classlabels_strings: Sequence[bytes] = ()) -> ZippedMaps:
    if bool(len(classlabels_int64s)) == bool(classlabels_strings):
        raise InputError("it must have class labels, as either numbers or strings")
    keys = tuple(map(text_of, classlabels_strings)) or tuple(classlabels_int64s.tolist())
    rows = scores.as_rows(x)
    ops.same_extent(rows.shape[1], const(len(keys)), "the scores of a row and the labels")
    return ZippedMaps(keys, rows)


def _spread(values: Tensor, places: Tensor, width: int) -> Tensor:
    """A row with each value in its place. Those whose place is outside are dropped."""

    def place(at: Sequence[Any]) -> list[Any]:
        position = places[at].to(INDEX)
        return [const(0), clamp(select(in_range(position, width), position, width), 0, width)]

    spare = ops.scatter(ops.full([1, width + 1], 0, values.dtype), (places.shape, place), values)
    return ops.narrow(spare, 1, 0, width)


@CONVERTERS.of("DictVectorizer")
def _dict_vectorizer(
    x: Map, int64_vocabulary: Array = NOTHING, string_vocabulary: Sequence[bytes] = (), *, vocabulary: Vocabulary
) -> Tensor | Strings:
    keys = _listed(vocabulary, string_vocabulary, int64_vocabulary)
    _require_like(x.keys, keys)
    distinct, sources = np.unique(_array(keys), return_inverse=True)
    places = looked_up(codes_of(x.keys), distinct, np.arange(len(distinct)), -1)
    row = ops.take(_spread(codes_of(x.values), places, len(distinct)), Constant(sources), 1)
    return Strings(row) if isinstance(x.values, Strings) else row


@CONVERTERS.of("CastMap")
def _cast_map(x: Map, cast_to: str = "TO_FLOAT", map_form: str = "DENSE", max_map: int = 1) -> Tensor | Strings:
    if (one_of(cast_to, ("TO_FLOAT", "TO_INT64", "TO_STRING"), "type") == "TO_STRING") != isinstance(x.values, Strings):
        raise UnsupportedError("converting between strings and numbers is not implemented")
    if one_of(map_form, ("DENSE", "SPARSE"), "form") == "DENSE":
        row = ops.unsqueeze(codes_of(x.values), 0)
    else:
        row = _spread(codes_of(x.values), codes_of(x.keys), max_map)
    return Strings(row) if cast_to == "TO_STRING" else ops.cast(row, I64 if cast_to == "TO_INT64" else F32)
