"""Every way in which Tilecast refuses."""


class TilecastError(Exception):
    """The base of all refusals."""


class InputError(TilecastError):
    """A model, file, option or argument is wrong."""


class NotAModelError(InputError):
    """A file does not parse."""


class UnsupportedError(TilecastError):
    """The input is valid, but Tilecast cannot compile it."""


class DataDependenceError(UnsupportedError):
    """The model's structure depends on the values of the `inputs` that it names."""

    def __init__(self, message: str, inputs: frozenset[str] = frozenset()) -> None:
        super().__init__(message)
        self.inputs = inputs


class DeviceError(TilecastError):
    """This machine lacks the hardware or the memory that a module needs."""


class InternalError(TilecastError):
    """A fault in Tilecast itself."""


# A call that is refused in these words is valid, and a module that was compiled for its shapes would take it.
RANK_IS_FIXED = "a rank is fixed in a module"
COMPUTED_ZERO = "the new shape has a computed 0"
SIZES_DISAGREE = ", and input '"
NEEDS_OWN_SHAPES = (RANK_IS_FIXED, COMPUTED_ZERO, SIZES_DISAGREE)


def printable(text: str) -> str:
    """A model's names may hold anything, such as a terminal's escape codes."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)
