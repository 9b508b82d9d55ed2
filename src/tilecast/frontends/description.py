"""What an ONNX model declares of itself. Unlike the model, this can be read without importing onnx."""

from msgspec import Struct


class Declared(Struct, frozen=True):
    name: str
    type: str  # As the standard spells it, such as "tensor(float)" or "seq(tensor(int64))".
    shape: tuple[int | str | None, ...] | None  # None is any rank, and within a shape any extent.
    dtype: str | None  # NumPy's name for the elements of a tensor, also of one in a sequence or an optional.
    has_rank: bool  # Whether it gives the rank of such a tensor.

    @property
    def is_tensor(self) -> bool:
        return self.type.startswith("tensor")

    @property
    def is_optional(self) -> bool:
        return self.type.startswith("optional")

    @property
    def is_numeric_tensor(self) -> bool:
        return self.is_tensor and self.dtype != "object"


class Metadata(Struct):
    """The names are those of ONNX Runtime's `ModelMetadata`."""

    producer_name: str
    graph_name: str
    graph_description: str
    domain: str
    description: str
    version: int
    custom_metadata_map: dict[str, str]


class Description(Struct):
    inputs: list[Declared]
    overridable: list[Declared]  # The inputs that have a default.
    outputs: list[Declared]
    metadata: Metadata
    dims: dict[str, int]  # Those that were to be fixed, and that the model has.
    has_external_data: bool
