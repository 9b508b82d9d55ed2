"""Operations that are out of reach, with what to do about each."""

from typing import Any, NoReturn

from tilecast.errors import UnsupportedError
from tilecast.frontends.program import Converter


def _refusing(names: str, reason: str) -> dict[str, Converter]:
    def refuse(*inputs: Any, **options: Any) -> NoReturn:
        raise UnsupportedError(reason)

    return dict.fromkeys(names.split(), refuse)


CONVERTERS = {
    **_refusing(
        "BeamSearch GreedySearch Sampling WhisperBeamSearch",
        "a whole search for tokens is not implemented; export the decoder alone, and call it in a loop",
    ),
    **_refusing("EPContext Snpe", "it holds another runtime's compiled code; use the model that it was made from"),
    **_refusing(
        "PackedAttention PackedMultiHeadAttention RemovePadding RestorePadding",
        "packing mode is not implemented; use the model from before it was converted to that",
    ),
    **_refusing("PagedAttention SparseAttention", "not implemented; export the model with GroupQueryAttention"),
}

# The domain `com.microsoft.nchwc`.
NCHWC = _refusing(
    "AveragePool Conv GlobalAveragePool GlobalMaxPool MaxPool ReorderInput ReorderOutput Upsample",
    "its layout is that of the CPU that saved the file; use the original model, or save it at ORT_ENABLE_EXTENDED",
)
