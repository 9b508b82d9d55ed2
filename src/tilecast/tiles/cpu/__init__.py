"""Pieces of CPU kernels."""
