"""Run a script with profile_memory from its first line, and write its recorded step's peak: FOLDER SCRIPT ARG..."""

import contextlib
import gc
import json
import os
import runpy
import sys
from pathlib import Path
from types import SimpleNamespace

import torch

import chakra_tools

folder, sys.argv = Path(sys.argv[1]), sys.argv[2:]


def end_step():
    with torch.profiler.record_function("step ends"):
        pass


chakra_tools.capture = lambda *_, **__: contextlib.nullcontext(SimpleNamespace(step=end_step))
with torch.profiler.profile(profile_memory=True) as profile:
    runpy.run_path(sys.argv[0], run_name="__main__")
    gc.collect()  # so that the profile has the frees of the model and the optimizer
path = folder / f"peak.{os.environ['RANK']}"
profile.export_chrome_trace(str(path))
events = json.loads(path.read_text())["traceEvents"]
*_, start, end = sorted(event["ts"] for event in events if event["name"] == "step ends")

# The profiler misses a free on one of Gloo's threads, and a race decides which thread frees a collective's buffer.
# Such a block would seem to be held for good, so only the blocks with both ends on record count.
held, changes = {}, []
for event in sorted((event for event in events if event["name"] == "[memory]"), key=lambda event: event["ts"]):
    address, size = event["args"]["Addr"], event["args"]["Bytes"]
    if size > 0:
        held[address] = event["ts"], size
    elif address in held:
        made_at, size = held.pop(address)
        changes += [(made_at, size), (event["ts"], -size)]

total, peak = 0, 0
for time, size in sorted(changes):
    total += size
    if start < time < end:
        peak = max(peak, total)
path.write_text(str(peak))
