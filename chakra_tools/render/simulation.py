"""ASTRA-sim's step beside ours, as text."""

from __future__ import annotations

from collections.abc import Iterator

from chakra_tools.analysis.simulation import SimulationFigures
from chakra_tools.render.section import time_of
from chakra_tools.text import Table, percent


def simulation_lines(result: SimulationFigures) -> Iterator[str | Table]:
    theirs = time_of(result.astra_sim_step_us)
    yield f"Step time: {time_of(result.step_us)} in our replay, {theirs} in ASTRA-sim ({percent(result.change)})"
    change = percent(result.astra_sim_window_us / result.window_us - 1 if result.window_us else None)
    windows = f"{time_of(result.window_us)} in our replay, {time_of(result.astra_sim_window_us)} in ASTRA-sim"
    yield f"All steps, from an idle GPU: {windows} ({change})"
    yield from map(str, result.notes)
    if result.causes:
        rows = [(f"{cause.change_us / 1000:+,.3f} ms", cause.text) for cause in result.causes]
        yield ""
        yield Table(("adds", "how ASTRA-sim differs"), rows)
