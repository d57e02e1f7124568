"""Run a script with profile_memory from its first line, and write its recorded step's peak: FOLDER SCRIPT ARG..."""

import contextlib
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
path = folder / f"peak.{os.environ['RANK']}"
profile.export_chrome_trace(str(path))
events = json.loads(path.read_text())["traceEvents"]
*_, start, end = sorted(event["ts"] for event in events if event["name"] == "step ends")
# The profiler misses the frees on Gloo's threads, so its own total drifts up. An address that is used again was freed.
held, peak = {}, 0
for event in sorted((event for event in events if event["name"] == "[memory]"), key=lambda event: event["ts"]):
    held[event["args"]["Addr"]] = max(0, event["args"]["Bytes"])
    if start < event["ts"] < end and event["args"]["Bytes"] > 0:
        peak = max(peak, sum(held.values()))
path.write_text(str(peak))
