"""Running modules on the CPU."""
