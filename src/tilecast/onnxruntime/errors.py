"""ONNX Runtime's exceptions. Each message begins as theirs do, since some programs look for the status in it."""

from collections.abc import Iterator
from contextlib import contextmanager

from tilecast.errors import DeviceError, InputError, TilecastError, UnsupportedError


class _Status(TilecastError):
    status = ""

    def __str__(self) -> str:
        return f"[ONNXRuntimeError] : {self.status} : {super().__str__()}"


class Fail(_Status):
    status = "1 : FAIL"


class InvalidArgument(_Status):
    status = "2 : INVALID_ARGUMENT"


class NoSuchFile(_Status):
    status = "3 : NO_SUCHFILE"


class NoModel(_Status):
    status = "4 : NO_MODEL"


class EngineError(_Status):
    status = "5 : ENGINE_ERROR"


class RuntimeException(_Status):
    status = "6 : RUNTIME_EXCEPTION"


class InvalidProtobuf(_Status):
    status = "7 : INVALID_PROTOBUF"


class ModelLoaded(_Status):
    status = "8 : MODEL_LOADED"


class NotImplemented(_Status):
    status = "9 : NOT_IMPLEMENTED"


class InvalidGraph(_Status):
    status = "10 : INVALID_GRAPH"


class EPFail(_Status):
    status = "11 : EP_FAIL"


class NotFound(_Status):
    status = "14 : NOT_FOUND"


@contextmanager
def as_statuses(for_bad_input: type[_Status]) -> Iterator[None]:
    try:
        yield
    except _Status:
        raise
    except InputError as error:
        raise for_bad_input(error) from None
    except UnsupportedError as error:
        raise NotImplemented(error) from None  # noqa: F901
    except DeviceError as error:
        raise RuntimeException(error) from None
    except TilecastError as error:
        raise Fail(error) from error


def unavailable(feature: str, remedy: str) -> _Status:
    return NotImplemented(f"Tilecast has no {feature}; {remedy}")
