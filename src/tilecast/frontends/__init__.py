"""Front ends: each turns a source model into a `Program` by calling `ops`."""
