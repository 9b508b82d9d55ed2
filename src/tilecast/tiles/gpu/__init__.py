"""Pieces of GPU kernels."""
