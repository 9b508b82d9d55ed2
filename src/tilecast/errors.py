"""Every way in which Tilecast refuses."""


class TilecastError(Exception):
    """The base of all refusals."""


class InputError(TilecastError):
    """A model, file, option or argument is wrong."""


class UnsupportedError(TilecastError):
    """The input is valid, but Tilecast cannot compile it."""


class DeviceError(TilecastError):
    """This machine lacks the hardware or the memory that a module needs."""


class InternalError(TilecastError):
    """A fault in Tilecast itself."""
