"""Graphs that come from no trace: text workloads and the example generator."""
