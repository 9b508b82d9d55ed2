"""Reading a model's `Description`."""

import math
from contextlib import suppress

import onnx

from tilecast.frontends.description import Declared, Description, Metadata
from tilecast.frontends.edits import Edits
from tilecast.frontends.onnx.editing import edit, innermost
from tilecast.frontends.onnx.signature import overridable_names

_MOST_CONSULTED = 1024  # Shape inference needs the values of no larger tensor.
_NO_VERSION = 2**63 - 1  # What ONNX Runtime reports for a model without one.


def describe(model: onnx.ModelProto, edits: Edits) -> Description:
    """This uses the model up. Dimensions that it lacks are passed over."""
    graph = model.graph
    names = {dim.dim_param for value in graph.input for dim in value.type.tensor_type.shape.dim}
    fixed = {name: extent for name, extent in edits.dims if name in names}
    edit(graph, Edits.checked(fixed, edits.outputs))
    stored = {tensor.name for tensor in graph.initializer}
    overridable = overridable_names(model)
    metadata = Metadata(
        _text(model.producer_name),
        _text(graph.name),
        _text(graph.doc_string),
        _text(model.domain),
        _text(model.doc_string),
        model.model_version if model.HasField("model_version") else _NO_VERSION,
        {_text(entry.key): _text(entry.value) for entry in model.metadata_props},
    )
    return Description(
        [_declared(value) for value in graph.input if value.name not in stored],
        [_declared(value) for value in graph.input if value.name in overridable],
        _inferred_outputs(model),
        metadata,
        fixed,
        any(tensor.data_location == onnx.TensorProto.EXTERNAL for tensor in graph.initializer),
    )


def _text(field: str | bytes) -> str:
    return field.decode(errors="replace") if isinstance(field, bytes) else field


def _inferred_outputs(model: onnx.ModelProto) -> list[Declared]:
    """As in ONNX Runtime, inference adds to what is declared."""
    outputs = list(map(_declared, model.graph.output))
    if all(each.shape is not None and all(isinstance(extent, int) for extent in each.shape) for each in outputs):
        return outputs
    for tensor in model.graph.initializer:
        if math.prod(tensor.dims) > _MOST_CONSULTED:
            tensor.ClearField("raw_data")
    own = {dim.dim_param for value in (*model.graph.input, *model.graph.output) for dim in _dimensions(value.type)}
    with suppress(onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError):
        inferred = onnx.shape_inference.infer_shapes(model).graph.output
        for dim in (dim for value in inferred for dim in _dimensions(value.type)):
            if dim.dim_param.startswith("unk__") and dim.dim_param not in own:  # Inference invents such names.
                dim.Clear()
        outputs = list(map(_declared, inferred))
    return outputs


def _dimensions(kind: onnx.TypeProto) -> list[onnx.TensorShapeProto.Dimension]:
    return list(kind.tensor_type.shape.dim)


def _declared(value: onnx.ValueInfoProto) -> Declared:
    kind = value.type
    shaped = kind.optional_type.elem_type if kind.HasField("optional_type") else kind
    shape = tuple(map(_extent, _dimensions(shaped))) if shaped.tensor_type.HasField("shape") else None
    return Declared(
        _text(value.name), _spelled(kind), shape, _numpy_name(kind), innermost(kind).tensor_type.HasField("shape")
    )


def _extent(dim: onnx.TensorShapeProto.Dimension) -> int | str | None:
    return dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else _text(dim.dim_param) or None


def _element_name(code: int) -> str:
    return onnx.TensorProto.DataType.Name(code).lower() if code in onnx.TensorProto.DataType.values() else str(code)


def _spelled(kind: onnx.TypeProto) -> str:
    match kind.WhichOneof("value"):
        case "sequence_type":
            return f"seq({_spelled(kind.sequence_type.elem_type)})"
        case "optional_type":
            return f"optional({_spelled(kind.optional_type.elem_type)})"
        case "map_type":
            return f"map({_element_name(kind.map_type.key_type)},{_spelled(kind.map_type.value_type)})"
        case "sparse_tensor_type":
            return f"sparse_tensor({_element_name(kind.sparse_tensor_type.elem_type)})"
    return f"tensor({_element_name(kind.tensor_type.elem_type)})"


def _numpy_name(kind: onnx.TypeProto) -> str | None:
    code = innermost(kind).tensor_type.elem_type
    return onnx.helper.tensor_dtype_to_np_dtype(code).name if code in onnx.helper.get_all_tensor_dtypes() else None
