"""Linkers: objects into one image for a CPU, or into a code object for an AMD GPU."""
