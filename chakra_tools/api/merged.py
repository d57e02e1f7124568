"""`chakra_tools.merge`, and the replay of the jobs that it has put on one cluster."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from itertools import accumulate, combinations
from typing import Any

import numpy as np

from chakra_tools.api.job import LoadedJob, ReplayResult, load, predicted, result_of
from chakra_tools.errors import ChakraError, require
from chakra_tools.et.saving import slice_rank
from chakra_tools.files import PathLike
from chakra_tools.hardware.cluster import (
    CLUSTER_KEYS,
    UNSPECIFIED,
    Cluster,
    cluster_given,
    described_setting,
    network_of,
    note_switches,
)
from chakra_tools.hardware.collective_time import Network
from chakra_tools.hardware.gpu import Gpu
from chakra_tools.hardware.topology import Topology, switches_of
from chakra_tools.job.job import Graphs, Job
from chakra_tools.job.ranks.assembly import assemble
from chakra_tools.job.ranks.merging import jobs_in, renumbered
from chakra_tools.job.ranks.placement import gpus_of
from chakra_tools.job.ranks.view import view_of, world_size
from chakra_tools.job.tables_builder import TablesBuilder
from chakra_tools.memory import collector_paused
from chakra_tools.notes import Note, Notes
from chakra_tools.predict.edits.selection import require_our_graphs
from chakra_tools.predict.modelled_collectives import guessed_bandwidth_text, other_hashes
from chakra_tools.predict.neighbours import Tenant, side_by_side
from chakra_tools.predict.replay_figures import Crowding, ReplayFigures, SharingJob
from chakra_tools.predict.what_if import WhatIf
from chakra_tools.report.traffic import Pair, Traffic
from chakra_tools.text import plain_text, runs_of, short

_MOST_JOBS = 64
_MOST_JOBS_IN_PAIRS = 8
_STAGGERS = 0.25, 0.5, 0.75  # of a step, between the starts of the jobs


def merge(*jobs: PathLike | LoadedJob, cluster: Cluster | PathLike | None = None) -> LoadedJob:
    """Put several jobs on one cluster. The result's `replay` says how much each slows the others.

    Their ranks are numbered in the order of the jobs.

    Args:
        *jobs: Two or more jobs, or their prefixes. One may be given several times.
        cluster: The cluster, or its file. It holds for ASTRA-sim's files, and for a replay that names no other.
    """
    are_jobs = all(isinstance(job, str | os.PathLike | LoadedJob) for job in jobs)
    require(are_jobs and len(jobs) > 1, "jobs", jobs, "two or more jobs, or their prefixes")
    given = cluster_given(cluster, {})
    with collector_paused():
        loaded = {job: job if isinstance(job, LoadedJob) else load(job) for job in jobs}
        parts = [part for job in jobs for part in (parts_of(loaded[job]) if loaded[job]._is_merged else [loaded[job]])]
        require(len(parts) <= _MOST_JOBS, "The number of jobs", len(parts), f"up to {_MOST_JOBS}")
        for part in parts:
            require_our_graphs(part._job, f"Merging {part.prefix}")
        network = _common_network(parts, given)
        given = _common_cluster(parts, given)
        sizes = _sizes(parts)
        if any(size % network.gpus_per_node for size in sizes[:-1]) and given.placement in (None, "ordered"):
            given = replace(given, placement=runs_of(np.concatenate(_positions(network, sizes)).tolist()))
        note_switches(given, _common_network(parts, given), sum(sizes), Notes())  # so that a bad link is refused now
        graphs = _joined([part._job for part in parts], _names(parts), given)
    inputs = [path for job in loaded.values() for path in job._inputs] + WhatIf(cluster=cluster).files
    return LoadedJob(" + ".join(part.prefix for part in parts), lambda: graphs, inputs)


def _sizes(parts: Sequence[LoadedJob]) -> list[int]:
    return [world_size(view_of(part._graphs)) for part in parts]


def _names(parts: Sequence[LoadedJob]) -> list[str]:
    """Return the last part of each job's prefix, with a number where several have the same."""
    names = [short(plain_text(os.path.basename(os.path.normpath(part.prefix)))) for part in parts]
    counts = Counter(names)
    return [f"{name} ({number})" if counts[name] > 1 else name for number, name in enumerate(names, 1)]


def _joined(jobs: Sequence[Graphs], names: Sequence[str], cluster: Cluster) -> Graphs:
    members = [job.members if isinstance(job, Job) else {} for job in jobs]
    copies, groups = renumbered(list(zip(names, jobs, members, strict=True)), cluster)
    builder = TablesBuilder()
    for copy in copies:
        for index, rank in enumerate(copy.ranks):
            builder.add(rank, slice_rank(copy, index)[0], copy.sources[index])
    return builder.build(groups)


def parts_of(merged: LoadedJob) -> list[LoadedJob]:
    """Return the jobs that were merged. Each has its name for a prefix."""
    return [LoadedJob(record.name, assemble(graphs), merged._inputs) for record, graphs in jobs_in(merged._graphs)]


def _common_cluster(parts: Sequence[LoadedJob], given: Cluster) -> Cluster:
    """Return the given cluster, with what it leaves open from those that the jobs were predicted or planned for."""
    machines = [part._job.infos[0].machine for part in parts]
    recorded = [replace(machine.cluster.over(machine.planned), intra_node_bandwidth=None) for machine in machines]
    recorded = [replace(cluster, placement=None) for cluster in recorded]
    for key in (key for key in CLUSTER_KEYS if key not in given.given()):
        values = {getattr(cluster, key): part.prefix for part, cluster in zip(parts, recorded, strict=True)}
        if len(differing := [(name, value) for value, name in values.items() if value is not None]) > 1:
            listed = " and ".join(f"{name} has {described_setting(key, value)}" for name, value in differing[:2])
            advice = f"Give the common cluster's with --{key.replace('_', '-')}."
            raise ChakraError(f"The jobs are of different clusters: {listed}.", advice)
    return reduce(Cluster.over, recorded, given)


def _common_network(parts: Sequence[LoadedJob], given: Cluster, gpu: Gpu | None = None) -> Network:
    return network_of(gpu or gpus_of(parts[0]._job, Notes())[0], _common_cluster(parts, given))


def _positions(network: Network, sizes: list[int]) -> list[Any]:
    """Return the GPUs of each job's ranks. Unless a placement says otherwise, no two jobs share a node."""
    per_node = network.gpus_per_node
    topology = network.topology or Topology(per_node)
    if topology.placement not in ("ordered", "scattered-nodes"):
        return np.split(switches_of(topology, sum(sizes)).position, list(accumulate(sizes))[:-1])
    firsts = list(accumulate((-(-size // per_node) * per_node for size in sizes), initial=0))
    position = switches_of(topology, firsts[-1]).position
    return [position[first : first + size] for first, size in zip(firsts, sizes, strict=False)]


def what_ifs_in_place(merged: LoadedJob, parts: list[LoadedJob], what_if: WhatIf, notes: Notes) -> list[WhatIf]:
    """Return the what-if for each job on its own, at its place in the common cluster."""
    given = what_if.target_cluster.over(merged._graphs.infos[0].machine.planned)
    cluster = _common_cluster(parts, given)
    network = _common_network(parts, given, what_if.target_gpu)
    if network.topology is None or network.topology.gpus_per_leaf is None:
        text = "one switch joins all nodes at full speed, so the jobs cannot meet; give --gpus-per-leaf for a fat tree"
        notes.say("warning", "no_shared_links", text)
        if given == UNSPECIFIED:
            return [what_if] * len(parts)
    if not cluster.inter_node_bandwidth:
        notes.say("guessed", "inter_node_bandwidth", guessed_bandwidth_text(network))
    cluster = replace(cluster, gpus_per_node=network.gpus_per_node, inter_node_bandwidth=network.inter)
    positions = _positions(network, _sizes(parts))
    what_ifs = []
    for index in range(len(parts)):
        # The other jobs' GPUs follow its own, so that every job sees the whole cluster.
        placement = runs_of(np.concatenate(positions[index:] + positions[:index]).tolist())
        settings: dict[str, Any] = dict.fromkeys(CLUSTER_KEYS) | {"cluster": replace(cluster, placement=placement)}
        what_ifs.append(replace(what_if, **settings))
    return what_ifs


def results_of_parts(merged: LoadedJob, what_if: WhatIf, notes: Notes) -> tuple[list[ReplayResult], list[SharingJob]]:
    """Replay each job beside the others."""
    if what_if.ranks is not None:
        raise ChakraError("--ranks cannot go with merged jobs.", "Change that job first with replay -o, and merge it.")
    parts = parts_of(merged)
    what_ifs = what_ifs_in_place(merged, parts, what_if, notes)
    alone = [predicted(part, own) for part, own in zip(parts, what_ifs, strict=True)]
    tenants = [Tenant(changed.run, None, changed.links and changed.links.switches) for _, changed, *_ in alone]
    alone_ns = np.array([max(1.0, prediction.periods.of_job) for prediction in alone])

    together = side_by_side(tenants)
    others = [side_by_side(tenants, stagger) for stagger in _STAGGERS]
    others += [
        side_by_side(tenants, luck=network.luck)
        for network in other_hashes(network_of(None, what_ifs[0].target_cluster))
    ]
    slowdowns = np.array([[job.step_ns for job in jobs] for jobs in (together, *others)]) / alone_ns
    by_other: list[dict[str, float]] = [{} for _ in parts]
    for pair in combinations(range(len(parts)), 2) if len(parts) <= _MOST_JOBS_IN_PAIRS else ():
        crowded = side_by_side([tenants[index] for index in pair]) if len(parts) > 2 else together
        for own, other, outcome in zip(pair, pair[::-1], crowded, strict=True):
            by_other[own][parts[other].prefix] = float(outcome.step_ns / alone_ns[own])

    results = []
    jobs = []
    sizes = _sizes(parts)
    for index, part in enumerate(parts):
        likely, low, high = (float(pick(slowdowns[:, index])) for pick in (lambda column: column[0], min, max))
        prediction = alone[index]
        if (together[index].slowdown > 1).any() or high > low:
            crowding = Crowding(together[index].slowdown, (low / likely, high / likely))
            prediction = predicted(part, what_ifs[index], crowding=crowding)
        results.append(result := result_of(part, what_ifs[index], prediction))
        job = SharingJob(
            name=part.prefix,
            first_rank=sum(sizes[:index]),
            ranks=sizes[index],
            alone_step_us=alone[index].figures.step_us,
            step_us=result.step_us,
            step_range_us=result.step_range_us,
            slowdown=likely,
            slowdown_range=[low, high],
            slowdown_by=by_other[index],
        )
        jobs.append(job)
    return results, jobs


def replay_merged(merged: LoadedJob, what_if: WhatIf) -> ReplayResult:
    """Return the figures of the slowest job, with the ranks of all and a row for each job."""
    notes = Notes()
    results, jobs = results_of_parts(merged, what_if, notes)
    slowest = max(results, key=lambda result: result.step_us)
    asked = what_if.target_cluster.over(merged._graphs.infos[0].machine.planned)
    _add_notes(notes, {job.name: result.notes for job, result in zip(jobs, results, strict=True)})
    changes = [change for change in slowest.changes if not change.startswith("placement ")]  # that is its own part
    figures = ReplayFigures(
        step_us=slowest.step_us,
        baseline_step_us=slowest.baseline_step_us,
        ranks=[
            replace(rank, rank=job.first_rank + rank.rank)
            for job, result in zip(jobs, results, strict=True)
            for rank in result.ranks
        ],
        changes=[f"the slowest of {len(jobs)} jobs on one cluster", *dict.fromkeys(changes + asked.descriptions())],
        notes=list(notes),
        step_range_us=slowest.step_range_us,
        doubts=slowest.doubts,
        network_levels_us=slowest.network_levels_us,
        jobs=jobs,
    )

    def make_graphs() -> Graphs:
        predictions = [result.job._graphs for result in results]
        machine = predictions[0].infos[0].machine  # its placement is that of all jobs in their order
        return _joined(predictions, [job.name for job in jobs], machine.asked.over(asked))

    combined = ReplayResult(**vars(figures))
    combined.job = LoadedJob(merged.prefix, make_graphs, [*merged._inputs, *what_if.files])
    combined._played = merged._refuse_merged
    return combined


def _add_notes(notes: Notes, by_job: dict[str, list[Note]]) -> None:
    """Add the jobs' notes. Those that only some have get the job's name."""
    shared = set.intersection(*map(set, by_job.values()))
    notes.add(note for note in next(iter(by_job.values())) if note in shared)
    for name, own in by_job.items():
        notes.add(
            Note(note.kind, f"in {name}, {note.text}", note.count, note.key) for note in own if note not in shared
        )


def traffic_of_merged(merged: LoadedJob, what_if: WhatIf) -> Traffic:
    """Return the traffic of one step of each job, as it runs beside the others."""
    notes = Notes()
    results, jobs = results_of_parts(merged, what_if, notes)
    each = [result.job.traffic() for result in results]
    _add_notes(notes, {job.name: traffic.notes for job, traffic in zip(jobs, each, strict=True)})
    pairs = [
        Pair(job.first_rank + pair.source, job.first_rank + pair.destination, pair.bytes)
        for job, traffic in zip(jobs, each, strict=True)
        for pair in traffic.pairs
    ]
    loads = [loads for traffic in each for loads in traffic.jobs]
    return Traffic(merged.prefix, sum(job.ranks for job in jobs), pairs, loads, list(notes))
