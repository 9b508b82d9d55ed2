"""The expression language, and the graph and kernel IRs that are written in it."""
