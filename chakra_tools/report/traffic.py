"""The bytes that each rank sends to each other in a step, and the load that they put on each level of the network."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import msgspec
import numpy as np

from chakra_tools.columns import Array
from chakra_tools.errors import ChakraError, require_extra
from chakra_tools.hardware.collective_time import switches_in
from chakra_tools.hardware.flows import Pattern
from chakra_tools.hardware.pair_bytes import pairs_of
from chakra_tools.job.ranks.placement import gpus_of
from chakra_tools.job.replay.run import Run
from chakra_tools.notes import Note, Notes
from chakra_tools.predict.like_groups import LikeGroups
from chakra_tools.predict.modelled_collectives import guessed_bandwidth_text
from chakra_tools.predict.other_network import note_assumptions
from chakra_tools.predict.traced_network import TracedNetwork
from chakra_tools.report.typical_step import TypicalStep
from chakra_tools.results import Result

if TYPE_CHECKING:
    from pandas import DataFrame

MOST_PAIRS = 5_000_000
_LEVELS = "node", "cards", "leaves", "pods"
_BINS = 200


class Pair(msgspec.Struct, gc=False):
    source: int
    destination: int
    bytes: int


@dataclass
class LevelLoad:
    level: str  # node, cards, leaves or pods
    bytes: int  # that go up through its links in a step
    bandwidth_gbs: float  # of those links together, in one direction
    load: list[float]  # the share of that which is in use, in each of equal parts of `span_us`


@dataclass
class JobLoads:
    name: str
    step: int
    span_us: float  # from the first rank's start of the step to the last one's end
    levels: list[LevelLoad]


@dataclass(repr=False)
class Traffic(Result):
    """A step's traffic. Its fields are what `chakra traffic --json` prints."""

    prefix: str
    ranks: int
    pairs: list[Pair]  # by source and destination; those that exchange nothing are left out
    jobs: list[JobLoads]  # one, unless several were merged
    notes: list[Note]

    def frame(self) -> DataFrame:
        """Return a DataFrame with a row for each pair."""
        require_extra("pandas", "Frames need")
        from pandas import DataFrame

        return DataFrame(map(msgspec.structs.astuple, self.pairs), columns=Pair.__struct_fields__)


class _Calls(NamedTuple):
    """A step's comm ops of one kind and algorithm in some like groups, as one rank makes them."""

    like: LikeGroups
    kind: str
    pattern: Pattern
    root: int
    rows: Array
    sizes: Array


def traffic_of(prefix: str, run: Run, step_index: int | None) -> Traffic:
    job = run.job
    notes = Notes(job.notes)
    traced = TracedNetwork(run, job.infos[0].machine.network_gpu or gpus_of(job, notes)[0])
    network = traced.network
    world = traced.collectives.world
    switches = switches_in(network, max(2, world))
    step = TypicalStep.of(job, run.periods(step_index))
    all_calls = list(_calls_in(step, traced))
    _require_few_pairs(all_calls)

    matrix = _Matrix(len(switches.position))
    through = np.zeros((len(job.comm_ops), len(_LEVELS)))  # the bytes of each comm op and its like, by level
    for calls in all_calls:
        groups = np.array(calls.like.groups)
        gpus = switches.position[groups]
        has_own_sizes = _add_all_to_alls(matrix, step, traced, calls) if calls.kind == "all_to_all" else None
        within_and_between = np.zeros(2)
        for source, target, share in pairs_of(
            calls.kind, calls.pattern, groups, gpus, network.gpus_per_node, calls.root
        ):
            nodes = switches.position[[source, target]] // network.gpus_per_node
            within_and_between += np.bincount(nodes[0] != nodes[1], minlength=2) * share
            is_left = slice(None) if has_own_sizes is None else ~has_own_sizes[source]
            matrix.add(source[is_left], target[is_left], share * calls.sizes.sum())
        routes = traced.placements[traced.collectives.class_index[calls.rows[0]]].routes
        above = routes.shares_above(calls.pattern) if routes else (0.0, 0.0)
        through[calls.rows] = np.outer(calls.sizes, [*within_and_between, *(within_and_between[1] * np.array(above))])

    note_assumptions(traced, notes)
    if through[:, 1].any() and not traced.knows_inter:
        notes.say("guessed", "inter_node_bandwidth", guessed_bandwidth_text(network))
    if len(job.ranks) < world and not job.infos[0].account.folded:
        notes.say("guessed", "ranks_alike", "the ranks that were not traced are taken to send as the traced ones do")
    if all_calls:
        notes.say("inferred", "nccl_algorithms", "who sends to whom in a collective follows NCCL's rings and trees")
    uplinks = switches.leaf_speed.sum() * switches.leaf_rate, switches.pod_speed.sum() * switches.pod_rate
    bandwidths = [world * network.intra, *(network.inter * links for links in (world, *uplinks))]
    return Traffic(prefix, world, matrix.pairs(), [_loads(prefix, step, through, bandwidths)], list(notes))


def _calls_in(step: TypicalStep, traced: TracedNetwork) -> Iterator[_Calls]:
    job = step.job
    collectives = traced.collectives
    patterns = traced.modelled.chosen(traced.modelled.pattern).astype(int)
    for like in collectives.like_groups:
        size = len(like.groups[0])
        alike = defaultdict(list)
        for row in like.rows[step.holds(job.comm_ops.node[like.rows])].tolist():
            kind = collectives.classes[collectives.class_index[row]].kind
            comm = job.comm_ops.records[row]
            if len(set(like.groups[0])) > 1 and kind != "barrier" and (comm.bytes > 0 or collectives.moves_data[row]):
                is_rooted = kind in ("broadcast", "reduce", "gather", "scatter") and 0 <= comm.local_peer < size
                alike[kind, patterns[row], comm.local_peer if is_rooted else 0].append(row)
        for (kind, pattern, root), rows in alike.items():
            sizes = traced.sizes[rows]
            if kind == "scatter" and job.ranks_of(job.comm_ops.node[rows[:1]]) != [like.groups[0][root]]:
                sizes = sizes * size  # only the root's input is the whole
            yield _Calls(like, kind, Pattern(pattern), root, np.array(rows), sizes)


def _require_few_pairs(all_calls: list[_Calls]) -> None:
    pairs = sum(
        len(calls.like.groups) * len(calls.like.groups[0]) ** 2 for calls in all_calls if calls.kind == "all_to_all"
    )
    if pairs > MOST_PAIRS:
        cause = f"The job's all-to-alls join {pairs:,} pairs of ranks, and the limit is {MOST_PAIRS:,}."
        raise ChakraError(cause, "Look at the job on fewer ranks.")


def _add_all_to_alls(matrix: _Matrix, step: TypicalStep, traced: TracedNetwork, calls: _Calls) -> Array:
    """Add what each traced rank sends in these all-to-alls, since their sizes differ. Return a mask of those ranks."""
    job = step.job
    collectives = traced.collectives
    parties = set(calls.like.traced)
    is_wanted = collectives.for_each_comm_op(
        [
            key.kind == "all_to_all" and party in parties
            for key, party in zip(collectives.classes, collectives.parties, strict=True)
        ]
    )
    rows = np.flatnonzero(is_wanted & step.holds(job.comm_ops.node))
    has_own_sizes = np.zeros(matrix.ranks, dtype=bool)
    for row, rank in zip(rows.tolist(), job.ranks_of(job.comm_ops.node[rows]), strict=True):
        members = np.array(collectives.parties[collectives.class_index[row]].ranks)
        splits = job.comm_ops.records[row].in_splits
        sizes = (
            np.array(splits) if len(splits) == len(members) else np.full(len(members), traced.sizes[row] / len(members))
        )
        matrix.add(np.full(len(members), rank)[members != rank], members[members != rank], sizes[members != rank])
        has_own_sizes[rank] = True
    return has_own_sizes


class _Matrix:
    """A sparse sum of bytes by pair."""

    def __init__(self, ranks: int) -> None:
        self.ranks = ranks
        self._keys = [np.zeros(0, np.int64)]
        self._bytes: list[Array] = [np.zeros(0)]
        self._unsummed = 0

    def add(self, source: Array, target: Array, size: Array | float) -> None:
        self._keys.append(source.astype(np.int64) * self.ranks + target)
        self._bytes.append(np.broadcast_to(size, len(source)))
        self._unsummed += len(source)
        if self._unsummed > MOST_PAIRS:
            self._sum()

    def _sum(self) -> None:
        keys, index = np.unique(np.concatenate(self._keys), return_inverse=True)
        self._bytes = [np.bincount(index, np.concatenate(self._bytes))]
        self._keys = [keys]
        self._unsummed = 0

    def pairs(self) -> list[Pair]:
        self._sum()
        sizes = np.rint(self._bytes[0]).astype(np.int64)
        columns = *np.divmod(self._keys[0], self.ranks), sizes
        return list(map(Pair, *(column[sizes > 0].tolist() for column in columns)))


def _loads(name: str, step: TypicalStep, through: Array, bandwidths_gbs: list[float]) -> JobLoads:
    """Spread each comm op's bytes evenly over its transfer."""
    job = step.job
    rows = np.flatnonzero(through.any(axis=1))
    end = step.schedule.end[job.comm_ops.node[rows]].astype(float)
    length = np.maximum(1, step.schedule.timing.transfer[rows])
    first_ns = float((end - length).min(initial=step.start.min()))
    span_ns = max(1.0, float(end.max(initial=step.end.max())) - first_ns)
    times = np.concatenate([[first_ns], end - length, end])
    order = np.argsort(times, kind="stable")
    levels = []
    for level, sizes, bandwidth in zip(_LEVELS, through[rows].T, bandwidths_gbs, strict=True):
        if sizes.any():
            rates = np.cumsum(np.concatenate([[0], sizes / length, -sizes / length])[order])
            sent = np.append(0, np.cumsum(rates[:-1] * np.diff(times[order])))
            edges_ns = np.linspace(0, span_ns, _BINS + 1)
            sent = np.interp(first_ns + edges_ns, times[order], sent)
            if job.infos[0].machine.cluster.inter_node_bandwidth:  # what these links cannot carry yet goes later
                sent = bandwidth * edges_ns + np.minimum.accumulate(sent - bandwidth * edges_ns)
            by_bin = np.diff(sent)
            load = np.maximum(0, by_bin * _BINS / span_ns / bandwidth).round(4)
            levels.append(LevelLoad(level, round(sizes.sum()), float(bandwidth), load.tolist()))
    return JobLoads(name, job.steps.numbers[step.index], span_ns / 1000, levels)
