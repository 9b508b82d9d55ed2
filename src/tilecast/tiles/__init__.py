"""Pieces that kernels are assembled from. Each emits kernel IR into a builder."""
