"""Passes over the graph IR. Each takes a graph and returns a new one."""
