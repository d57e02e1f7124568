"""How many times as long each comm op takes on another network, or among more ranks.

The model gives only the ratio. A comm op's measured time stays the anchor.
"""

from __future__ import annotations

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from chakra_tools.columns import Array
from chakra_tools.hardware.cluster import Cluster, network_of, note_switches
from chakra_tools.hardware.collective_time import Network, Placement, bus_factor
from chakra_tools.hardware.gpu import Gpu
from chakra_tools.hardware.uncertainty import GUESSED_BANDWIDTH_FACTORS
from chakra_tools.job.job import Job
from chakra_tools.notes import Notes
from chakra_tools.predict.edits.replicas import ReplicaLayout
from chakra_tools.predict.modelled_collectives import (
    Links,
    ModelledCollectives,
    guessed_bandwidth_text,
    model_error,
    other_hashes,
)
from chakra_tools.predict.traced_network import TracedNetwork

_SLOWDOWN_WORTH_A_WARNING = 2.5
_EXTREME_SIZES = (1.0, 1e10)  # bytes


class CommRatios(NamedTuple):
    """Each array has an item for each comm op."""

    ratio: Array  # how many times as long it takes
    links: Links | None = None
    sharing_slowdown: Array | None = None  # that its measured time already holds


class NetworkChange(NamedTuple):
    likely: CommRatios
    alternatives: list[tuple[str, CommRatios]]  # each with the cause of the uncertainty


def on_other_network(
    traced: TracedNetwork, gpu: Gpu | None, asked: Cluster, layout: ReplicaLayout | None, notes: Notes
) -> tuple[NetworkChange, Cluster]:
    """Return the change, and the cluster that it holds for. What `asked` leaves open is the GPU's, or as traced."""
    cluster = traced.cluster
    if gpu is not None and gpu != traced.gpu:
        cluster = replace(cluster, gpus_per_node=gpu.gpus_per_node, intra_node_bandwidth=gpu.link)
    cluster = asked.over(traced.asked_before.over(cluster))
    network = network_of(gpu or traced.gpu, cluster)

    collectives = traced.collectives
    placements = collectives.placements(network, layout)
    sizes = traced.sizes
    if layout is not None:
        sizes = sizes * collectives.for_each_comm_op(
            [float(layout.input_share(key.kind, key.group)) for key in collectives.classes]
        )
    modelled = collectives.modelled(network, placements, sizes)
    times_ns = _anchored_times(traced, modelled)
    change = NetworkChange(
        _ratios(traced, times_ns, modelled), _model_alternatives(traced, times_ns, modelled, network, placements)
    )

    for hashed in other_hashes(network):
        other = collectives.modelled(hashed, placements, sizes)
        change.alternatives.append(("hashing", _ratios(traced, _anchored_times(traced, other), other)))

    note_switches(cluster, network, layout.ranks if layout else collectives.world, notes)
    any_crosses_nodes = bool((modelled.crosses_nodes & collectives.moves_data).any())
    note_assumptions(traced, notes)
    _note_no_effect(traced, asked, any_crosses_nodes, notes)
    if asked.inter_node_bandwidth or traced.knows_inter:
        return change, cluster
    if any_crosses_nodes:
        notes.say("guessed", "inter_node_bandwidth", guessed_bandwidth_text(network))
        for factor in GUESSED_BANDWIDTH_FACTORS:
            other = collectives.modelled(network._replace(inter=network.inter * factor), placements, sizes)
            change.alternatives.append(("bandwidth", _ratios(traced, _anchored_times(traced, other), other)))
    return change, replace(cluster, inter_node_bandwidth=None)


def on_unknown_network(job: Job, layout: ReplicaLayout, notes: Notes) -> NetworkChange:
    """Return how the comm ops change in a wider job on a network that nothing describes.

    With nothing known of the machine, only the bytes on each link can be counted. At worst, latency grows too.
    """
    likely = np.ones(len(job.comm_ops))
    worst = np.ones(len(job.comm_ops))
    for row, comm in enumerate(job.comm_ops.records):
        if comm.group in layout.widened:
            ranks_before = len(job.members[comm.group])
            ranks_after = len(layout.widened[comm.group])
            link_growth = bus_factor(comm.kind, ranks_after) / bus_factor(comm.kind, ranks_before)
            likely[row] = link_growth * layout.input_share(comm.kind, comm.group)
            tree_depth_growth = math.log(ranks_after, ranks_before)
            worst[row] = max(likely[row], tree_depth_growth)

    text = "the machine is unknown, so all links are taken to be as traced; give --gpus-per-node and the bandwidths"
    notes.say("guessed", "links_as_traced", text)
    return NetworkChange(CommRatios(likely), [("network", CommRatios(worst))])


def _anchored_times(traced: TracedNetwork, modelled: ModelledCollectives) -> Array:
    """Keep each comm op's measured time over its modelled one.

    A comm op that ran within a node says nothing of the network between nodes, so its factor stays within nodes.
    Leaving its node must not rid it of that factor, though: it gains no more than the model does.
    """
    anchors = traced.anchors
    factor = anchors.measured / anchors.modelled
    in_proportion = modelled.total() * factor
    at_least = np.minimum(in_proportion, anchors.measured)
    return np.where(anchors.crossed_nodes, in_proportion, np.maximum(at_least, modelled.total(within_factor=factor)))


def _ratios(traced: TracedNetwork, unshared_ns: Array, modelled: ModelledCollectives) -> CommRatios:
    collectives = traced.collectives
    new_ns = unshared_ns * traced.sharing_slowdown + traced.waiting
    ratio = np.where(collectives.moves_data, new_ns / np.maximum(collectives.transfer, 1), 1)
    return CommRatios(ratio, traced.links_of(modelled, unshared_ns), traced.sharing_slowdown)


def _model_alternatives(
    traced: TracedNetwork, times_ns: Array, modelled: ModelledCollectives, network: Network, placements: list[Placement]
) -> list[tuple[str, CommRatios]]:
    """Return the quickest and the slowest that the comm ops may be, given how far the model can be trusted."""
    collectives = traced.collectives
    before_ns = traced.modelled.total()
    after_ns = modelled.total()
    is_changed = ~np.isclose(after_ns, before_ns)
    if not (is_changed & collectives.moves_data).any():
        return []

    error = np.where(is_changed, 1 + model_error(modelled.crosses_nodes), 1)
    # What a comm op took beyond the model may be a fixed delay, rather than a factor.
    with_fixed_delay = np.where(traced.unshared_ns > before_ns, after_ns + traced.unshared_ns - before_ns, times_ns)
    candidates = [times_ns / error, times_ns * error, with_fixed_delay]
    if network.intra != traced.network.intra:  # or it may be the fault of links that the job leaves behind
        candidates.append(np.where(is_changed, after_ns, times_ns))
    is_unsized = collectives.for_each_comm_op([key.bytes < 0 and key.kind != "barrier" for key in collectives.classes])
    for size in _EXTREME_SIZES if is_unsized.any() else ():  # a time may be all latency, or all bandwidth
        sizes = np.full(len(times_ns), size)
        before = collectives.modelled(traced.network, traced.placements, sizes).total()
        ratio = collectives.modelled(network, placements, sizes).total() / before
        candidates.append(np.where(is_unsized, traced.unshared_ns * ratio, times_ns))
    extremes = (np.min(candidates, axis=0), np.max(candidates, axis=0))
    return [("network_model", _ratios(traced, extreme, modelled)) for extreme in extremes]


def note_assumptions(traced: TracedNetwork, notes: Notes) -> None:
    collectives = traced.collectives
    moves_data = collectives.moves_data
    if moves_data.any():
        notes.extend(traced.notes)

    is_unsized = [key.bytes < 0 and key.kind != "barrier" for key in collectives.classes]
    count = np.count_nonzero(moves_data & collectives.for_each_comm_op(is_unsized))
    notes.count("guessed", "sizes_from_times", "collectives of unknown size, sized by their time", int(count))

    lacks_group = [not key.ends and key.group not in collectives.job.members for key in collectives.classes]
    count = np.count_nonzero(moves_data & collectives.for_each_comm_op(lacks_group))
    notes.count("guessed", "group_as_world", "collectives of an unknown group, taken to be among all ranks", int(count))

    slowdown = traced.unshared_ns[moves_data].sum() / max(1.0, traced.modelled.total()[moves_data].sum())
    if slowdown > _SLOWDOWN_WORTH_A_WARNING and traced.gpu:
        text = (
            f"the traced collectives took {slowdown:.1f} times as long as {traced.gpu.name}'s links need, through "
            "slower links, waiting or a busy GPU; the prediction keeps that factor within nodes"
        )
        notes.say("warning", "calls_slow", text)


def _note_no_effect(traced: TracedNetwork, asked: Cluster, any_crosses_nodes: bool, notes: Notes) -> None:
    asks_about_inter = (
        asked.inter_node_bandwidth or asked.inter_node_latency is not None or asked.switches_only().given()
    )
    if asks_about_inter and not any_crosses_nodes and "nvlink" not in str(asked.link_speed):
        notes.say("warning", "no_effect", "nothing is sent between nodes, so that network changes nothing")
    elif asked.intra_node_bandwidth and not traced.collectives.moves_data.any():
        notes.say("warning", "no_effect", "the job does not communicate, so its links change nothing")
