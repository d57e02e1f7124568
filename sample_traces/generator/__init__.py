"""A small model of a GPU training job that writes the traces PyTorch would. It shares no code with chakra_tools."""

from sample_traces.generator.machine import Hardware
from sample_traces.generator.training import Job, run
from sample_traces.generator.writer import Style, write_traces

__all__ = ["Hardware", "Job", "Style", "run", "write_traces"]
