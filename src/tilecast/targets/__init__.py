"""Hardware facts, as data."""
