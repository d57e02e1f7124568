"""A prediction as graphs of its own, which record the machine that it holds for."""

from __future__ import annotations

from dataclasses import replace

from chakra_tools.astra.runnable import agreed
from chakra_tools.edits.add_replicas import add_replicas
from chakra_tools.edits.replica_layout import Layout
from chakra_tools.hardware.gpu import as_device
from chakra_tools.hardware.machine import Machine
from chakra_tools.model.job import Graphs
from chakra_tools.notes import Notes
from chakra_tools.replay.retiming import as_measured
from chakra_tools.replay.run import Run


def predicted_graphs(
    run: Run, changes: list[str], machine: Machine, layout: Layout | None, step_range: tuple[float, float] = (1.0, 1.0)
) -> Graphs:
    graphs = as_measured(run.job, run.lagless().schedule(), changes)
    for info in graphs.infos:
        if machine.gpu and machine.gpu != info.machine.gpu:
            info.devices = [as_device(machine.gpu)]
        info.machine = machine
        info.account.step_range = step_range
    return agreed(add_replicas(graphs, run.job.members, layout) if layout else graphs, Notes())


def with_network_speed(machine: Machine, speed: float) -> Machine:
    """Scale the machine's bandwidths, so that a later prediction starts from the links that these times hold for."""
    links = {name: value * speed for name, value in machine.cluster.given().items() if name.endswith("bandwidth")}
    in_range = all(1e-6 <= value < 1e9 for value in links.values())
    return machine.on(cluster=replace(machine.cluster, **links)) if in_range else machine  # type: ignore[arg-type]
