"""LLVM text for each kind of chip, and the worker processes that compile it."""
