"""The network model, applied to all of a job's comm ops. Traced jobs and dry runs both time theirs here."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from chakra_tools.hardware.collective_time import Network, Placement, collective_time
from chakra_tools.model.tables import Array
from chakra_tools.predict.link_sharing import Links

# How far the model may be off for one comm op. benchmarks/hardware.py measures errors of this size.
_ERROR_WITHIN_A_NODE = 0.15
_ERROR_BETWEEN_NODES = 0.35


class Message(NamedTuple):
    """All that a comm op's time depends on, beside the network."""

    kind: str
    bytes: float
    placement: Placement


class ModelledCollectives(NamedTuple):
    """Each array has an item for each comm op. Times are nanoseconds."""

    within: Array
    between: Array
    latency: Array
    empty: Array  # the whole time of the same comm op with no bytes
    crosses_nodes: Array

    def total(self, within_factor: Array | float = 1.0) -> Array:
        total_ns: Array = np.maximum(self.within * within_factor, self.between) + self.latency
        return total_ns

    def links(self, moves_data: Array) -> Links:
        """Return which link each comm op fills, and for how much of its time."""
        load = np.clip(1 - self.empty / self.total(), 0, 1)
        return Links(is_bound_by_nic=self.between > self.within, load=np.where(moves_data, load, 0))


def model_collectives(network: Network, messages: Sequence[Message]) -> ModelledCollectives:
    times_us = {}
    for message in set(messages):
        time = collective_time(network, message.kind, message.bytes, message.placement)
        empty = collective_time(network, message.kind, 0, message.placement)
        times_us[message] = (time.within, time.between, time.latency, empty.total())
    within, between, latency, empty_ns = np.array([times_us[message] for message in messages]).reshape(-1, 4).T * 1000
    crosses_nodes = np.array([message.placement.crosses_nodes for message in messages], dtype=bool)
    return ModelledCollectives(within, between, latency, empty_ns, crosses_nodes)


def model_error(crosses_nodes: Array) -> Array:
    return np.where(crosses_nodes, _ERROR_BETWEEN_NODES, _ERROR_WITHIN_A_NODE)


def error_of_placement(placement: Placement) -> float:
    return _ERROR_BETWEEN_NODES if placement.crosses_nodes else _ERROR_WITHIN_A_NODE


def guessed_bandwidth_text(network: Network) -> str:
    return f"{network.inter:g} GB/s a GPU between nodes; give yours with --inter-node-bandwidth"
