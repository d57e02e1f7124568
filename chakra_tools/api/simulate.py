"""`chakra_tools.simulate`. It is apart from the rest of the API so that other commands need not import it."""

from __future__ import annotations

import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from chakra_tools.api.job import LoadedJob, load
from chakra_tools.columns import Array
from chakra_tools.errors import ChakraError, require
from chakra_tools.et.astra.dimensions import analytical_faults, host_faults
from chakra_tools.et.astra.ns3.files import NS3_PROGRAM, add_ns3_files, ns3_flags, ns3_network, read_ns3_network
from chakra_tools.et.astra.ns3.running import (
    Ns3Cost,
    cost_of,
    patience_for,
    require_room,
    require_room_for_switches,
    run_ns3,
)
from chakra_tools.et.astra.ns3.workload import ALGORITHMS, SIMULATED, WORKLOAD, Ns3Workload
from chakra_tools.et.astra.simulator import (
    Inputs,
    logged_graphs,
    logged_schedule,
    program_named,
    read_log,
    run_astra_sim,
    schedule_of,
    system_in,
    with_a_twin,
)
from chakra_tools.et.astra.starter_files import (
    PROGRAM,
    add_starter_files,
    network_meant_by,
    require_like_nodes,
    system_settings,
)
from chakra_tools.et.check_and_repair import check_with
from chakra_tools.et.job_files import check_prefix, find_graphs, groups_file_of, groups_path, job_files
from chakra_tools.et.loading import load_graphs, load_job
from chakra_tools.files import PathLike, WriteError, atomic_batch, guarding
from chakra_tools.hardware.cluster import UNSPECIFIED, Cluster, cluster_given
from chakra_tools.hardware.collective_time import switches_in
from chakra_tools.job.comm import CommOp
from chakra_tools.job.defects import Finding
from chakra_tools.job.job import Job
from chakra_tools.job.kinds import BROADCAST, TRANSFER_KINDS
from chakra_tools.job.ranks.view import view_of
from chakra_tools.job.replay.laws import lacks_times
from chakra_tools.job.replay.run import Run, baseline_of, measured_run
from chakra_tools.job.replay.schedule import NEVER, Schedule
from chakra_tools.job.replay.timing import measured_timing
from chakra_tools.memory import collector_paused
from chakra_tools.notes import Note, Notes
from chakra_tools.predict.what_if import WhatIf
from chakra_tools.report.simulation import SimulationFigures, compare_with_log
from chakra_tools.results import Result

_STARTER_FILES = "system.json", "network.yml", "memory.json"
_PROGRAMS = {"analytical": PROGRAM, "ns3": NS3_PROGRAM}
_AS_TRACED = replace(UNSPECIFIED, placement="ordered")  # it changes no time, and the prediction records the links


class Simulation(SimulationFigures):
    """The result of a simulation. Its dataclass fields are what `chakra simulate --json` prints."""

    job: LoadedJob  # ASTRA-sim's run, as a job of its own


@dataclass(repr=False)
class WrittenForNs3(Result):
    command: str
    estimate: Ns3Cost
    notes: list[Note]


def _on_standard_error(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def simulate(
    prefix: PathLike,
    *,
    backend: str = "analytical",
    astra_sim: PathLike | None = None,
    system: PathLike | None = None,
    network: PathLike | None = None,
    groups: PathLike | None = None,
    output: PathLike | None = None,
    gpu: PathLike | None = None,
    cluster: Cluster | PathLike | None = None,
    all_steps: bool = False,
    announce: Callable[[str], object] = _on_standard_error,
) -> Simulation:
    """Run ASTRA-sim on a job, and say why its step differs from ours.

    Args:
        prefix: The graphs PREFIX.<rank>.et.
        backend: "analytical", or "ns3", which simulates each packet on the cluster's real links.
        astra_sim: That backend's program. By default it is found on the PATH.
        system: A system file to use in place of PREFIX.system.json.
        network: A network file to use in place of PREFIX.network.yml. For ns-3, a config in place of the cluster's.
        groups: A groups file to use in place of PREFIX.groups.json.
        output: A prefix at which to write ASTRA-sim's run as a job.
        gpu: The GPU on which to time graphs that have no durations.
        cluster: A cluster or its file. The job is first predicted for it.
        all_steps: Let ns-3 simulate the traffic of every step, and not only that of the typical one.
        announce: It is told how long ns-3 will take, before the run. By default that goes to standard error.
    """
    require(isinstance(backend, str) and backend in _PROGRAMS, "backend", backend, " or ".join(_PROGRAMS))
    require(all_steps in (False, True), "all_steps", all_steps, "True or False")
    require(callable(announce), "announce", announce, "a function that takes a text")
    for name, path in {"astra_sim": astra_sim, "system": system, "network": network}.items():
        require(isinstance(path, str | os.PathLike | None), name, path, "a path")
    if output is not None:
        check_prefix(output)
    program = program_named(astra_sim, _PROGRAMS[backend], backend)

    with tempfile.TemporaryDirectory() as name, guarding([*job_files(prefix, groups), system, network]):
        folder = Path(name)
        with collector_paused():
            subject = _prepared(prefix, groups, gpu, cluster, backend == "ns3", folder)
            run, lacks_comm_times = _our_run(subject.job)
            if backend == "ns3":
                files = _Ns3Files(subject, system, network, all_steps, will_run=True)
                announce(str(files.cost))
                logged, seconds = files.run(program, run.job, folder / "ns3")
            else:
                logged = _run_analytical(program, subject, run.job, system, network, folder)
            result = _compared(run, logged, lacks_comm_times, subject.notes)
        if backend == "ns3":
            result.backend = backend
            result.estimate = files.cost
            result.seconds = seconds

        read = [groups or groups_path(prefix), *(path for path in (system, network) if path)]
        result.job = LoadedJob(os.fspath(output or prefix), lambda: logged_graphs(run.job, logged), read)
        if output is not None:
            result.job.save(output)
    return result


def write_for_ns3(
    prefix: PathLike,
    folder: PathLike,
    *,
    system: PathLike | None = None,
    network: PathLike | None = None,
    groups: PathLike | None = None,
    gpu: PathLike | None = None,
    cluster: Cluster | PathLike | None = None,
    all_steps: bool = False,
) -> WrittenForNs3:
    """Write all that `simulate` would give ns-3 into a new folder, with a script that runs it."""
    target = Path(folder)
    if not os.fspath(folder) or (os.path.lexists(target) and not (target.is_dir() and not any(target.iterdir()))):
        raise ChakraError(f"{target} exists already.", "Give --write a new or an empty folder.")
    with tempfile.TemporaryDirectory() as scratch, collector_paused():
        subject = _prepared(prefix, groups, gpu, cluster, True, Path(scratch))
        files = _Ns3Files(subject, system, network, all_steps, will_run=False)
        return WrittenForNs3(files.write(target), files.cost, list(subject.notes))


class _Subject(NamedTuple):
    """The graphs that both simulators play."""

    name: PathLike  # for errors
    job: Job
    on_disk: Callable[[], tuple[PathLike, PathLike | None]]  # it returns their prefix and groups file, and may be slow
    cluster: Cluster  # as far as they do not record it
    notes: Notes


def _prepared(
    prefix: PathLike,
    groups: PathLike | None,
    gpu: PathLike | None,
    cluster: Cluster | PathLike | None,
    for_ns3: bool,
    folder: Path,
) -> _Subject:
    """Return the graphs with our times for the cluster that ASTRA-sim will have. A prediction goes into `folder`."""
    name = prefix
    asked = cluster_given(cluster, {})
    notes = Notes()
    if gpu is not None:
        load(prefix, groups=groups).timed(gpu, asked).save(folder / "timed")
        prefix = folder / "timed"
        groups = None
        asked = UNSPECIFIED
    groups = groups or groups_file_of(prefix)
    faults = check_with(prefix, groups).faults
    is_alone = _is_a_job_of_one_rank(prefix)
    if is_alone and for_ns3:
        raise ChakraError(f"{name} has one rank, so ns-3 has no network to simulate.", "Leave --backend out.")
    _refuse(name, [fault for fault in faults if not (is_alone and fault.code == "missing_ranks")])

    job = load_job(prefix, groups)
    if lacks_times(job):
        require(for_ns3 or asked == UNSPECIFIED, "cluster", cluster, "given with a GPU, as the graphs lack durations")
        return _Subject(name, job, lambda: (prefix, groups), asked, notes)
    asked = _cluster_to_predict(job, asked, for_ns3, notes)
    if asked == UNSPECIFIED:
        return _Subject(name, job, lambda: (prefix, groups), UNSPECIFIED, notes)
    predicted = LoadedJob(os.fspath(prefix), job, []).replay(WhatIf(cluster=asked))
    notes.add(note for note in predicted.notes if note.key != "no_effect" or asked != _AS_TRACED)

    def save() -> tuple[PathLike, PathLike | None]:
        saved = predicted.save(folder / "predicted")
        notes.add(() if for_ns3 else (note for note in saved.notes if "ns3" not in note.key))
        return folder / "predicted", groups_file_of(folder / "predicted")

    return _Subject(name, predicted.job._job, save, UNSPECIFIED, notes)


def _cluster_to_predict(job: Job, asked: Cluster, for_ns3: bool, notes: Notes) -> Cluster:
    """Return what to predict the job for, so that both simulators have one cluster. UNSPECIFIED leaves it as it is."""
    info = job.infos[0]
    machine = info.machine
    is_measured = machine.cluster == UNSPECIFIED or info.account.merged is not None  # its jobs were timed apart
    if is_measured and (for_ns3 or asked != UNSPECIFIED or machine.planned.switches_only() != UNSPECIFIED):
        asked = asked.over(machine.planned)
        if asked == UNSPECIFIED:
            text = "the graphs record no cluster, so both simulators have the one that their times and GPU suggest"
            notes.say("guessed", "cluster_as_traced", text)
            asked = _AS_TRACED
    network = network_meant_by(info, asked)
    is_adaptive = network.topology is not None and network.topology.routing != "ecmp"
    if for_ns3 and is_adaptive and switches_in(network, len(job.ranks)).spines:
        text = "ns-3 can only hash each flow onto one path, so our replay has ecmp in place of adaptive routing"
        notes.say("replaced", "routing_hashed", text)
        return replace(asked, routing="ecmp")
    return asked


def _refuse(prefix: PathLike, faults: Iterable[Finding]) -> None:
    for fault in faults:
        raise ChakraError(f"ASTRA-sim cannot run {prefix}: {fault}.", "`chakra check` lists all faults.")


def _our_run(loaded: Job) -> tuple[Run, bool]:
    """Return our run, with all ranks starting together as in ASTRA-sim, and whether its comm ops lack times."""
    lacks_comm_times = bool(lacks_times(loaded) and loaded.nodes.duration.any())
    run = measured_run(loaded) if lacks_comm_times else baseline_of(loaded).run
    return replace(run, job=replace(run.job, offsets=np.zeros_like(run.job.offsets))), lacks_comm_times


def _compared(run: Run, logged: Schedule, lacks_comm_times: bool, notes: Notes) -> Simulation:
    if missing := np.count_nonzero(logged.end == NEVER):
        cause = f"ASTRA-sim finished, but its log lacks {missing:,} of the {len(run.job.nodes):,} nodes."
        raise ChakraError(cause, "An old release keeps only the end of its log. Upgrade it, or trace fewer steps.")
    if lacks_comm_times:
        text = "the graphs give their communication no durations, so our replay takes ASTRA-sim's"
        notes.say("replaced", "comm_times_borrowed", text)
        run = replace(run, timing=replace(run.timing, transfer=logged.timing.transfer))
    return Simulation(**vars(compare_with_log(run, logged, list(notes))))


def _run_analytical(
    program: str, subject: _Subject, job: Job, system: PathLike | None, network: PathLike | None, folder: Path
) -> Schedule:
    prefix, groups = subject.on_disk()
    notes = subject.notes
    own_system, own_network, memory = _starter_files(prefix, job, folder, notes)
    groups_file = (groups or groups_path(prefix)) if job.groups else None
    inputs = Inputs(prefix, system or own_system, network or own_network, memory, groups_file)
    is_alone = len(job.ranks) == 1
    if is_alone:
        inputs = with_a_twin(inputs, folder, notes)
    else:
        _refuse(subject.name, analytical_faults(inputs.network, inputs.system, len(job.ranks)))
    return logged_schedule(job, run_astra_sim(program, inputs, len(job.ranks), folder), notes, has_twin=is_alone)


def _kept_times(job: Job, all_steps: bool) -> Array:
    """Return our time for each comm op outside the typical step. Those steps only need to lead up to it."""
    if all_steps or len(job.steps) == 1 or lacks_times(job):
        return np.full(len(job.comm_ops), SIMULATED)
    in_step = job.steps.of_node[job.comm_ops.node] == job.steps.typical
    return np.where(in_step, SIMULATED, measured_timing(job).transfer)


class _Ns3Files:
    """All that ns-3 gets for a job, and what it will cost. The user's files stand in for ours."""

    def __init__(
        self, subject: _Subject, system: PathLike | None, config: PathLike | None, all_steps: bool, will_run: bool
    ) -> None:
        self._subject = subject
        job = subject.job
        ranks = len(job.ranks)
        network = network_meant_by(job.infos[0], subject.cluster)
        if config is None:
            require_like_nodes(view_of(job))
            self._network = ns3_network(network, ranks)
        else:
            self._network = read_ns3_network(config)
            _refuse(subject.name, host_faults(config, ranks, "the job"))
            text = f"ns-3 has the links of {config}; our replay and NCCL's connections keep to the job's cluster"
            subject.notes.say("warning", "ns3_own_config", text)
        if network.per_peer:
            text = "this GPU has a link to each peer in its node, and ns-3 has a switch there"
            subject.notes.say("replaced", "ns3_node_switch", text)
        ours = system_settings(job.infos[0], dimensions=1, chunks=1, all_to_all="direct")
        of_collectives = {key: value for key, value in ours.items() if "implementation" in key or "splits" in key}
        self._system = (system_in(system) if system else ours) | of_collectives
        self._system["per-node-custom-implementation"] = ALGORITHMS
        if system:
            text = f"the algorithms and the chunks of {system}, since ns-3 runs NCCL's connections"
            subject.notes.say("left out", "ns3_own_system", text)

        if will_run:
            require_room_for_switches(self._network)
        self._workload = Ns3Workload(job, network, _kept_times(job, all_steps))
        self.cost = cost_of(self._workload, self._network)
        if will_run:
            require_room(self._workload, self.cost)
        subject.notes.add(self._workload.notes)

    def write(self, folder: Path) -> str:
        """Write the files, and return the command that runs them."""
        dimensions = [len(self._subject.job.ranks)]
        flags = ns3_flags(WORKLOAD)
        open_files = self._workload.open_files
        with atomic_batch() as batch:  # so that a folder with a script is whole
            command = add_ns3_files(batch, folder, self._network, self._system, dimensions, flags, open_files)
            try:
                self._workload.write(self._subject.on_disk()[0], folder)
            except OSError as error:
                raise WriteError(folder, error) from error
        return command

    def run(self, program: str, job: Job, folder: Path) -> tuple[Schedule, float]:
        """Return ns-3's run, and the seconds that it took."""
        self._system["trace-enabled"] = 1
        self.write(folder)
        notes = self._subject.notes
        patience = patience_for(self._workload, self._network)
        began = time.monotonic()
        log = run_ns3(program, folder, len(job.ranks), self.cost, patience, notes)
        seconds = round(time.monotonic() - began, 2)
        return schedule_of(job, self._workload.as_original(read_log(log, notes)), log, notes), seconds


def _is_a_job_of_one_rank(prefix: PathLike) -> bool:
    if list(find_graphs(prefix)) != [0]:
        return False
    graphs = load_graphs(prefix, None, [])
    is_whole = all(info.origin is not None and (info.world_size or 1) == 1 for info in graphs.infos)
    return is_whole and not graphs.comm_ops.where(_has_peers).any()


def _has_peers(comm: CommOp) -> bool:
    return comm.simulated.comm_type not in (None, BROADCAST) or comm.kind in TRANSFER_KINDS


def _starter_files(prefix: PathLike, job: Job, folder: Path, notes: Notes) -> list[Path]:
    """Return the paths of the system, network and memory files. Missing ones are written into `folder`.

    Another tool's graphs have none, and get those of the default cluster.
    """
    paths = [Path(f"{os.fspath(prefix)}.{suffix}") for suffix in _STARTER_FILES]
    if all(path.exists() for path in paths):
        return paths
    with atomic_batch() as batch:
        add_starter_files(batch, folder / "default", view_of(job), job.groups, notes)
    notes.say("guessed", "default_cluster", f"{prefix} lacks starter files, so the default cluster's stand in for them")
    return [
        path if path.exists() else folder / f"default.{suffix}"
        for path, suffix in zip(paths, _STARTER_FILES, strict=True)
    ]
