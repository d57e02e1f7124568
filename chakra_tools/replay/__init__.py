"""Replay all ranks of a job together."""
