"""The code around the kernels: dispatches, their memory, the host program that launches them, and the thread pool."""
