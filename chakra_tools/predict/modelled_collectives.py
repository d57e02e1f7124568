"""The network model applied to all of a job's comm ops, with what they cost each other and the kernels beside them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from statistics import NormalDist
from typing import Any, NamedTuple

import numpy as np

from chakra_tools.columns import Array
from chakra_tools.hardware.collective_time import (
    CollectiveTime,
    Network,
    Placement,
    collective_time,
    times_by_algorithm,
)
from chakra_tools.hardware.flows import Luck, Pattern, Routes
from chakra_tools.hardware.gpu import Gpu
from chakra_tools.hardware.uncertainty import COMM_ERROR_BETWEEN_NODES, COMM_ERROR_WITHIN_A_NODE
from chakra_tools.job.job import Job
from chakra_tools.job.kinds import CPU_DEVICE, NO_ROW
from chakra_tools.job.replay.run import Run
from chakra_tools.job.replay.schedule import StartTimes
from chakra_tools.predict.shared_switches import Demands, SharedSwitches
from chakra_tools.predict.speeds import rounded_ns

# What can limit a comm op, by stable keys.
LEVEL_NAMES = {
    "latency": "latency",
    "node": "the links within a node",
    "cards": "the network cards",
    "leaves": "the leaves' uplinks",
    "pods": "the pods' uplinks",
}
LEVELS = tuple(LEVEL_NAMES)
_LATENCY = LEVELS.index("latency")
_HELD_UP = 1.1  # a comm op that the switches slow by more counts as limited by them

_NONE = np.zeros(0)
_MOST_ROUNDS = 12
_SETTLED = 0.002  # the rounds end once no slowdown changes by more than this share


_NCCL_SMS = 16  # an estimate: each of NCCL's channels holds an SM, and large collectives use 8 to 32 of them
_ROUNDS = 3


# Comm ops that use one link at the same time share its bandwidth.


class Links(NamedTuple):
    """Each array has an item for each comm op."""

    # One that leaves its node counts for the network card, whichever link bounds it. If it changed links with the
    # bandwidth, a faster card would set it against others, and could slow the step.
    crosses_nodes: Array
    load: Array  # the share of its time for which it fills that link
    shares: Array  # of its time, with a column for each of LEVELS
    switches: SharedSwitches | None = None

    def shares_in(self, run: Run) -> Array:
        """Return `shares` for that run. What a comm op loses to others goes to the links they meet on."""
        if self.switches is None:
            return self.shares
        return self.shares_after(self.switches.slowdowns(_ends_of_comm_ops(run), run.timing.transfer))

    def shares_after(self, slowdown: Array) -> Array:
        """Return `shares` once the switches have slowed each comm op so much. They then limit all of its bytes."""
        assert self.switches
        shares = self.shares.copy()
        demands = self.switches.demands
        for index in np.flatnonzero(slowdown[demands.rows] > _HELD_UP).tolist():
            row = demands.rows[index]
            latency = shares[row, _LATENCY] / slowdown[row]
            shares[row] = 0
            shares[row, [_LATENCY, _busiest_level(demands.routes[index], demands.pattern[index])]] = (
                latency,
                1 - latency,
            )
        return shares


def _busiest_level(routes: Routes, pattern: int) -> int:
    of_leaves, of_pods = routes.busiest(Pattern(pattern)).mean(axis=0)
    return LEVELS.index("pods" if of_pods > of_leaves else "leaves")


def with_shared_links(run: Run, links: Links, already_applied: Array) -> Run:
    """Slow down the comm ops that overlap. `already_applied` is the slowdown that their times hold now.

    Slower comm ops overlap with others in turn, so it takes several rounds.
    """
    unshared_ns = run.timing.transfer / already_applied
    applied = already_applied
    for round_number in range(_MOST_ROUNDS):
        wanted = slowdowns(run, links)
        if np.allclose(wanted, applied, rtol=_SETTLED):
            break
        needs_damping = round_number >= _MOST_ROUNDS // 2  # two states may alternate
        applied = (wanted + applied) / 2 if needs_damping else wanted
        run = replace(run, timing=replace(run.timing, transfer=rounded_ns(unshared_ns * applied)))
    return run


def slowdowns(run: Run, links: Links) -> Array:
    """Return how many times as long each comm op takes as it would with its link to itself."""
    job = run.job
    transfer = run.timing.transfer
    slowdown = np.ones(len(transfer))
    if _never_overlap(job) and links.switches is None:
        return slowdown
    end = _ends_of_comm_ops(run)
    if links.switches is not None:
        slowdown = links.switches.slowdowns(end, transfer)

    # Each rank has two links. Each link gets its own stretch of one time axis, so that one sweep serves them all.
    link_number = 2 * job.nodes.rank_index(job.comm_ops.node) + np.where(links.crosses_nodes, 1, 0)
    end = end + link_number * (end.max() + 1)
    start = end - transfer

    # A link carries both directions at once, so sends and receives do not compete.
    for opposite_kind in ("recv", "send"):
        competes = (transfer > 0) & np.array([comm.kind != opposite_kind for comm in job.comm_ops.records])
        if competes.any():
            crowding = _crowding(start[competes], end[competes], links.load[competes])
            slowdown[competes] = np.maximum(slowdown[competes], crowding)
    members = job.collectives.comm_op
    slowdown[members] = job.collectives.greatest(slowdown[members])
    return slowdown


def _ends_of_comm_ops(run: Run) -> Array:
    return run.replayer(run.timing).ends(StartTimes(run.job.offsets), run.job.comm_ops.node).astype(float)


def _never_overlap(job: Job) -> bool:
    """Tell whether no comm ops can overlap: each rank has one stream for them all, and batches none."""
    lanes = np.unique(job.nodes.lane[job.comm_ops.node])
    all_on_streams = (job.nodes.lanes.device[lanes] != CPU_DEVICE).all()
    none_batched = (job.comm_ops.carrier == NO_ROW).all()
    one_lane_a_rank = len(np.unique(job.nodes.lanes.rank_index[lanes])) == len(lanes)
    return bool(all_on_streams and none_batched and one_lane_a_rank)


def _crowding(start: Array, end: Array, load: Array) -> Array:
    """Return each transfer's length over the progress that it makes, if an overloaded link serves all alike."""
    times = np.concatenate([start, end])
    order = np.argsort(times, kind="stable")
    total_load = np.cumsum(np.concatenate([load, -load])[order])
    progress_between_times = np.diff(times[order]) / np.maximum(1, total_load[:-1])
    progress = np.empty(len(times))
    progress[order] = np.append(0, np.cumsum(progress_between_times))
    progress_made = progress[len(start) :] - progress[: len(start)]
    crowding: Array = np.maximum(1, np.round((end - start) / np.maximum(progress_made, 1e-3), 6))
    return crowding


# The network model, applied to all of a job's comm ops. Traced jobs and dry runs both time theirs here.


class Message(NamedTuple):
    """All that a comm op's time depends on, beside the network."""

    kind: str
    bytes: float
    placement: Placement


class ModelledCollectives(NamedTuple):
    """Each array has an item for each comm op. Those that are a CollectiveTime's have such a row for each algorithm.

    Times are nanoseconds.
    """

    within: Array
    between: Array
    latency: Array
    wire: Array
    on_cards: Array
    pattern: Array
    empty: Array  # the whole time of the same comm op with no bytes
    crosses_nodes: Array
    message: Array  # an index into `messages`
    messages: list[Message]
    luck: Luck

    def total(self, within_factor: Array | float = 1.0) -> Array:
        """Return the quickest algorithm's time. The factor comes first, or a faster link could pick a slower one."""
        total_ns: Array = (np.maximum(self.within * within_factor, self.between) + self.latency).min(axis=0)
        return total_ns

    def chosen(self, by_algorithm: Array) -> Array:
        """Return each comm op's value for its quickest algorithm."""
        quickest = (np.maximum(self.within, self.between) + self.latency).argmin(axis=0)
        values: Array = by_algorithm[quickest, np.arange(len(quickest))]
        return values

    def links(self, job: Job, moves_data: Array, slowdown_in_node: Array = _NONE) -> Links:
        """Return which links each comm op fills, and for how much of its time.

        `slowdown_in_node` is how many times as long as modelled it takes, from having been traced so slowly within a
        node. No faster network would help that one.
        """
        total = self.total()
        within, between, latency, wire, on_cards = map(self.chosen, self[:5])
        pattern = self.chosen(self.pattern).astype(int)
        unhindered = np.maximum(within, on_cards)
        load = np.where(moves_data, np.clip((unhindered + latency - self.empty) / total, 0, 1), 0)

        level = np.where(between > within, LEVELS.index("cards"), LEVELS.index("node"))
        routes: list[Any] = [message.placement.routes for message in self.messages]
        for row in np.flatnonzero(between > unhindered * (1 + _SETTLED)).tolist():
            level[row] = _busiest_level(routes[self.message[row]], pattern[row])
        shares = np.zeros((len(total), len(LEVELS)))
        shares[:, _LATENCY] = np.clip(np.maximum(latency, self.empty) / total, 0, 1)
        shares[np.arange(len(total)), level] = 1 - shares.sum(axis=1)
        if (held := np.flatnonzero(slowdown_in_node > _HELD_UP)).size:
            latency_share = shares[held, _LATENCY] / slowdown_in_node[held]
            shares[held] = 0
            shares[held, _LATENCY] = latency_share
            shares[held, LEVELS.index("node")] = 1 - latency_share

        rows = np.flatnonzero(moves_data & (wire > 0) & any(used and used.switches.spines for used in routes))
        if not len(rows):
            return Links(self.crosses_nodes, load, shares)
        used = [routes[message] for message in self.message[rows].tolist()]
        demands = Demands(rows, used, pattern[rows], (wire / unhindered)[rows], latency[rows], (latency / total)[rows])
        return Links(self.crosses_nodes, load, shares, SharedSwitches(job, demands, self.luck))


def model_collectives(network: Network, messages: Sequence[Message]) -> ModelledCollectives:
    index_of: dict[Message, int] = {}
    indexes = np.array([index_of.setdefault(message, len(index_of)) for message in messages], dtype=int)
    choices = [times_by_algorithm(network, *message) for message in index_of]
    most = max(map(len, choices), default=1)
    by_message = np.array([times + times[:1] * (most - len(times)) for times in choices])
    *times_us, pattern = by_message.reshape(-1, most, len(CollectiveTime._fields)).T[..., indexes]
    empty_us = np.array([collective_time(network, kind, 0, placement).total() for kind, _, placement in index_of])
    crosses_nodes = np.array([message.placement.crosses_nodes for message in index_of], dtype=bool)
    return ModelledCollectives._make(
        [
            *(time_us * 1000 for time_us in times_us),
            *(pattern, empty_us[indexes] * 1000, crosses_nodes[indexes], indexes, list(index_of), network.luck),
        ]
    )


def other_hashes(network: Network) -> list[Network]:
    """Return the network with the best and with the worst of ECMP's hashes, if it has any."""
    topology = network.topology
    is_hashed = topology is not None and topology.routing == "ecmp"
    return [network._replace(luck="best"), network._replace(luck="worst")] if is_hashed else []


def model_error(crosses_nodes: Array) -> Array:
    return np.where(crosses_nodes, COMM_ERROR_BETWEEN_NODES, COMM_ERROR_WITHIN_A_NODE)


def error_of_placement(placement: Placement) -> float:
    return COMM_ERROR_BETWEEN_NODES if placement.crosses_nodes else COMM_ERROR_WITHIN_A_NODE


def guessed_bandwidth_text(network: Network) -> str:
    return f"{network.inter:g} GB/s a GPU between nodes; give yours with --inter-node-bandwidth"


# What work costs in a whole job beyond what it costs alone. A trace has these in its times; a model must add them.


def slowest_gpu_factor(gpu: Gpu, ranks: int) -> float:
    """Return how much slower than the mean a job's slowest GPU is likely to be. That one sets the pace."""
    deviations = NormalDist().inv_cdf((ranks - 0.375) / (ranks + 0.25))  # Blom's formula for the expected maximum
    return 1 + gpu.speed_spread * deviations


def overlap_slowdown(gpu: Gpu) -> float:
    """Return how many times as long a kernel and a collective both take while they run side by side."""
    return gpu.sms / max(gpu.sms / 2, gpu.sms - _NCCL_SMS)


def with_overlap_slowed(run: Run, slowdown: float, moves_data: Array) -> Run:
    """Return the run with kernels and collectives slowed while they run side by side.

    Slower work overlaps with more in turn, so it takes several rounds.
    """
    job = run.job
    kernels = job.computing
    if not len(kernels) or not moves_data.any():
        return run
    alone = run.timing
    lost_share = 1 - 1 / slowdown  # of the time side by side
    members = job.collectives.comm_op

    for _ in range(_ROUNDS):
        timing = run.timing
        ends = run.schedule().end
        # Each rank gets its own stretch of one time axis, so that one sweep serves them all.
        stretch = int(ends.max()) + 1
        kernel_ends = ends[kernels] + job.nodes.rank_index(kernels).astype(np.int64) * stretch
        comm_ends = ends[job.comm_ops.node] + job.nodes.rank_index(job.comm_ops.node).astype(np.int64) * stretch
        kernel_spans = kernel_ends - timing.work[kernels], kernel_ends
        comm_spans = comm_ends - np.where(moves_data, timing.transfer, 0), comm_ends

        beside_kernels = _covered(comm_spans, by=kernel_spans)
        if not beside_kernels.any():
            break
        beside_kernels[members] = job.collectives.greatest(beside_kernels[members])
        work = alone.work.copy()
        work[kernels] += np.rint(_covered(kernel_spans, by=comm_spans) * lost_share).astype(work.dtype)
        transfer = rounded_ns(alone.transfer + beside_kernels * lost_share)
        run = replace(run, timing=replace(timing, work=work, transfer=transfer))
    return run


def _covered(spans: tuple[Array, Array], by: tuple[Array, Array]) -> Array:
    """Return for how long each span runs beside at least one of the others."""
    times = np.concatenate(by)
    order = np.argsort(times, kind="stable")
    running = np.cumsum(np.repeat([1, -1], len(by[0]))[order])
    times = times[order]
    busy_until = np.append(0, np.cumsum(np.diff(times) * (running[:-1] > 0)))
    start, end = spans
    covered: Array = np.interp(end, times, busy_until) - np.interp(start, times, busy_until)
    return covered
