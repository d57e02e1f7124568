"""A job of several steps, for the tests of both of ASTRA-sim's backends."""

from helpers import Trace, loaded


def three_steps(folder):
    """Each step of two ranks waits for an all-reduce of 1,024 bytes, which takes 100."""
    traces = [Trace(folder / "t", rank, groups={"0": (0, 1)}) for rank in (0, 1)]
    for trace in traces:
        for number, at in enumerate((0, 120, 240), 1):
            trace.op(f"ProfilerStep#{number}", at, 120).collective("allreduce", at + 1, at + 10, 100, seq=number)
            trace.call("cudaDeviceSynchronize", at + 12, 100)
    return loaded(*traces)
