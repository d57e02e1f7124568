"""The model of links and routes against ns-3's times for single collectives, and its cost on 16,384 ranks."""

import os
import subprocess
import sys
import tempfile
import time
from collections import defaultdict

import numpy as np
import pandas as pd

from benchmarks.hardware import errors_of, summary
from benchmarks.hardware_tables import measured
from chakra_tools.hardware.flows import HashedPaths, fair_rates
from chakra_tools.hardware.topology import Switches, Topology

HASHES = 8
PAYLOAD, HEADER = 4000, 36  # bytes of a packet
THREE_LEVELS = "--gpus-per-leaf 32 --oversubscription 2 --gpus-per-pod 2048 --pod-oversubscription 4 --routing ecmp"


def steps_of(row, ranks):
    """Return ASTRA-sim's algorithm as steps of messages. A rank sends its next ones when it has received a step's."""
    count = len(ranks)
    places = np.arange(count)

    def ring(targets, size, steps):
        return [[(ranks[place], ranks[target], size) for place, target in enumerate(targets)]] * steps

    if row.algorithm == "ring":
        return ring((places + 1) % count, row.bytes / count, 2 * (count - 1))
    if row.algorithm == "two_level":
        inner = row.gpus_per_node
        onwards, backwards = (places - places % inner + (places + way) % inner for way in (1, -1))
        across = ring((places + inner) % count, row.bytes / count, 2 * (count // inner - 1))
        return ring(onwards, row.bytes / inner, inner - 1) + across + ring(backwards, row.bytes / inner, inner - 1)
    in_turn = [ring((places + shift) % count, row.bytes / count, 1)[0] for shift in range(1, count)]
    return in_turn if row.algorithm == "direct1" else [[message for step in in_turn for message in step]]


class Messages:
    """All messages of a row, with the microseconds for which each needs each link."""

    def __init__(self, row) -> None:
        per_node = row.gpus_per_node
        topology = Topology(
            per_node, row.gpus_per_leaf, row.oversubscription, row.network == "rails", placement=row.placement
        )
        self.switches = switches = Switches(topology, row.ranks)
        nodes = np.arange(row.ranks).reshape(-1, per_node)
        jobs = [nodes.ravel()] if row.job_ranks == row.ranks else [nodes[job::2].ravel() for job in range(row.jobs)]
        listed = [(number, *sent) for job in jobs for number, step in enumerate(steps_of(row, job)) for sent in step]
        self.step, self.sender, self.receiver = np.array([sent[:3] for sent in listed]).T
        self.source, self.target = switches.position[self.sender], switches.position[self.receiver]
        self.is_local = self.source // per_node == self.target // per_node
        self.climbs = ~self.is_local & (switches.leaf_of(self.source) != switches.leaf_of(self.target))
        us_per_byte = 8e-3 / np.where(self.is_local, row.node_gbps, row.link_gbps)
        self.alone_us = np.array([sent[3] for sent in listed]) * (1 + HEADER / PAYLOAD) * us_per_byte
        hops = np.where(self.is_local, 2, np.where(self.climbs, 6, 4))
        self.round_trip_us = hops * (2 * row.link_latency_us + PAYLOAD * us_per_byte)

    def loads(self, hash_number):
        """Return the share of each link that each message takes at full speed. The nodes' own links come last."""
        switches = self.switches
        links = len(switches.rates)
        loads = np.zeros((len(self.step), links + 2 * switches.gpus))
        every = np.arange(len(self.step))
        loads[every, self.source + np.where(self.is_local, links, switches.first_link["card_up"])] = 1
        loads[every, self.target + np.where(self.is_local, links + switches.gpus, switches.first_link["card_down"])] = 1
        if self.climbs.any():
            for hop in HashedPaths(switches, self.source[self.climbs], self.target[self.climbs]).links(hash_number):
                loads[every[self.climbs], hop] = 1 / switches.rates[hop]
        return loads

    def as_flows_us(self, hash_number):
        """Play the messages one event at a time, sharing the links max-min fairly."""
        loads = self.loads(hash_number)
        sent_by, awaited = defaultdict(list), defaultdict(list)
        for index, (step, sender, receiver) in enumerate(zip(self.step, self.sender, self.receiver, strict=True)):
            sent_by[step, sender].append(index)
            awaited[step, receiver].append(index)
        start = np.where(self.step == 0, 0.0, np.inf)
        end = np.full(len(start), np.inf)
        left_us = self.alone_us.copy()
        now = 0.0
        while (left_us > 0).any():
            moving = np.flatnonzero((start <= now) & (left_us > 0))
            used = loads[moving][:, loads[moving].any(axis=0)]
            rates = fair_rates(used[np.newaxis], np.ones((1, len(moving))), np.ones(len(moving)))[0]
            until = min(now + (left_us[moving] / rates).min(initial=np.inf), start[start > now].min(initial=np.inf))
            left_us[moving] -= rates * (until - now)
            now = until
            for index in moving[left_us[moving] < 1e-6]:
                left_us[index] = 0
                # A receiver only counts the messages from each peer, so one that overtakes another stands in for it.
                rank = self.receiver[index]
                first = np.flatnonzero((self.sender == self.sender[index]) & (self.receiver == rank) & (end == np.inf))[
                    0
                ]
                end[first] = now + self.round_trip_us[index]
                step = self.step[first]
                while sent_by[step + 1, rank]:  # a later step's message may have come first
                    ready = max(end[awaited[step, rank]].max(), start[sent_by[step, rank]].max())
                    if ready == np.inf:
                        break
                    start[sent_by[step + 1, rank]] = ready
                    step += 1
        return end.max()

    def by_busiest_link_us(self, hash_number):
        """Let each step last as long as its busiest link needs, as a replay does with a whole collective."""
        loads_us = self.loads(hash_number) * self.alone_us[:, np.newaxis]
        steps = (self.step == step for step in np.unique(self.step))
        return sum(loads_us[step].sum(axis=0).max() + self.round_trip_us[step].mean() for step in steps)


def against_ns3() -> None:
    table = pd.read_csv(measured() / "tables" / "ns3-collectives.csv").query("congestion_control == 'none'")
    rows = [Messages(row) for row in table.itertuples()]
    for name, method in {"as flows": Messages.as_flows_us, "by the busiest link": Messages.by_busiest_link_us}.items():
        times = [np.mean([method(row, number) for number in range(HASHES if row.climbs.any() else 1)]) for row in rows]
        errors = errors_of(times, table.ns3_mean_us)
        print(f"{len(table)} collectives {name}, against ns-3's mean: {summary(errors)}, worst {errors.max():.1%}")


def large_jobs() -> None:
    plan = "--ranks 16384 --gpu h100-sxm --batch 4096 --sequence 8192"
    with tempfile.TemporaryDirectory() as folder:
        dlrm = os.path.join(os.environ["CHAKRA_PUBLIC_TRACES"], "dlrm-8gpu")
        subprocess.run(
            [sys.executable, "-m", "chakra_tools", "convert", dlrm, "-o", f"{folder}/dlrm"],
            check=True,
            capture_output=True,
        )
        for command in (
            "scale {}/dlrm --data-parallel-group 0 --ranks 16384",
            f"plan llama3-405b {plan} --tp 8 --pp 16 --cp 1 --microbatch 1 --virtual-stages 4 --overlap-dp",
            f"plan llama3-70b {plan}",
        ):
            words = f"{command} {THREE_LEVELS}".split()
            began = time.perf_counter()
            process = subprocess.Popen(
                [sys.executable, "-m", "chakra_tools", *(word.format(folder) for word in words)],
                stdout=subprocess.DEVNULL,
            )
            _, status, usage = os.wait4(process.pid, 0)
            assert status == 0, command
            print(f"{time.perf_counter() - began:5.1f} s {usage.ru_maxrss / 1e3:6,.0f} MB  {command.format('')}")


if __name__ == "__main__":
    against_ns3()
    large_jobs()
