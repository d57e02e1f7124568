"""ASTRA-sim's ns-3 backend. A fake plays its traps; the real one runs too where it is on the PATH."""

import json
import os
import resource
import shutil
import signal
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

import pytest
from helpers import chakra, chakra_json, foreign_job, foreign_node, keys
from stepped import three_steps

from chakra_tools import ChakraError, Cluster, WhatIf, check_job, load, plan, simulate
from chakra_tools.et.astra.ns3 import running
from chakra_tools.et.astra.ns3.files import NS3_PROGRAM, ns3_network
from chakra_tools.et.astra.ns3.links import wiring_of
from chakra_tools.et.astra.ns3.messages import NcclTraffic
from chakra_tools.hardware.cluster import network_of

SEND, RECV, COLLECTIVE = 5, 6, 7
GIB = 1 << 30
FAKE = Path(__file__).with_name("fake_ns3.py")
FIXED = {"tp": 1, "pp": 1, "virtual_stages": 1, "cp": 1, "ep": 1, "microbatch": 1, "recompute": "none"}
TINY = {"model_type": "llama", "hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 2}
TINY |= {"num_attention_heads": 4, "num_key_value_heads": 4, "vocab_size": 512}


def network(**settings):
    """Nodes of two GPUs, with 100 GB/s within them and 10 between."""
    return network_of(None, Cluster(2, 100, 10, **settings))


@pytest.fixture
def fake(tmp_path):
    """Return a program that behaves as `fake_ns3.py` says, or has a fault. It leaves its process id in `pid`."""

    def write(fault=""):
        program = tmp_path / "ns3"
        program.write_text(f'#!/bin/sh\necho $$ > {tmp_path}/pid\nexec {sys.executable} {FAKE} "{fault}" "$@"\n')
        program.chmod(0o755)
        return program

    return write


def is_gone(tmp_path):
    state = subprocess.run(["ps", "-o", "stat=", "-p", (tmp_path / "pid").read_text().strip()], capture_output=True)
    return state.stdout.strip()[:1] in (b"", b"Z")


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def send(node, target, size, after=(), us=10):
    return foreign_node(node, SEND, after, us, comm_dst=target, comm_size=size, comm_tag=0)


def recv(node, source, size, after=(), us=10):
    return foreign_node(node, RECV, after, us, comm_src=source, comm_size=size, comm_tag=0)


@pytest.fixture
def job(tmp_path):
    """Two ranks compute for 100, and all-reduce 1 MB in 50."""
    nodes = [foreign_node(1, us=100), foreign_node(2, COLLECTIVE, after=(1,), us=50, comm_size=10**6)]
    return foreign_job(tmp_path / "job", nodes, nodes)


def planned(tmp_path, **settings):
    (tmp_path / "tiny.json").write_text(json.dumps(TINY))
    job = {"ranks": 8, "batch": 8, "sequence": 128, "gpu": "h100-sxm", "gpus_per_node": 2, "inter_node_bandwidth": 1}
    plan(tmp_path / "tiny.json", output=tmp_path / "job", **job, **FIXED | settings)
    return tmp_path / "job"


class TestLinks:
    def rates(self, ranks, **settings):
        return Counter(cable.bits_per_s / 8e9 for cable in wiring_of(network(**settings), ranks).cables)

    def test_with_no_topology_one_switch_joins_the_cards(self):
        lines = wiring_of(network(), 4).text().splitlines()
        assert lines[:3] == ["11 7 12", "4 5 6 7 8 9 10", "0 4 800000000000bps 250ns 0"]  # 2 nodes, 4 cards, 1 leaf
        assert lines[6:8] == ["0 6 80000000000bps 500ns 0", "6 7 80000000000bps 500ns 0"]

    def test_one_node_needs_no_cards(self):
        assert wiring_of(network(), 2).switches == 1

    def test_a_leaf_of_4_at_3_to_1_has_two_uplinks_of_two_thirds(self):
        rates = self.rates(8, gpus_per_leaf=4, oversubscription=3)
        assert {round(rate, 2): count for rate, count in rates.items()} == {100: 8, 10: 16, 6.67: 4}

    def test_pods_have_spines_of_their_own_and_share_the_cores(self):
        wiring = wiring_of(network(gpus_per_leaf=2, gpus_per_pod=4, pod_oversubscription=2), 8)
        assert wiring.switches == 4 + 8 + 4 + 4 + 2 and len(wiring.cables) == 8 + 16 + 8 + 4

    def test_a_slow_link_has_its_rate_and_a_failed_one_is_left_out(self):
        assert self.rates(4, gpus_per_leaf=2, link_speed="card1=0.5 leaf0-spine1=0") == {100: 4, 10: 9, 5: 2}

    @pytest.mark.parametrize(
        ("settings", "on_the_first_leaf"),
        [
            ({}, [0, 1]),
            ({"rails": True}, [0, 2]),
            ({"placement": "scattered"}, [0, 2]),
            ({"placement": "3,1,2,0"}, [0, 2]),
        ],
    )
    def test_rails_and_placements_rewire_the_hosts(self, settings, on_the_first_leaf):
        cables = wiring_of(network(gpus_per_leaf=2, **settings), 4).cables[4:]
        leaves = [cable.far for cable in cables[1:8:2]]
        assert [rank for rank, leaf in enumerate(leaves) if leaf == leaves[0]] == on_the_first_leaf

    def test_the_config_has_thresholds_for_every_rate(self):
        config = ns3_network(network(link_speed="card1=0.5"), 4).config
        assert config["KMIN_MAP"] == "3 40000000000 800 80000000000 800 800000000000 800"

    def test_a_switch_with_too_many_ports_is_refused(self):
        with pytest.raises(ChakraError, match="1,026 ports"):
            ns3_network(network(), 1026)


class TestMessages:
    def data(self, kind, size, members, **settings):
        """The bytes of each message that is no signal, by its ends."""
        sent = NcclTraffic(network(**settings), 4).of_collective(kind, size, members)
        return sorted((one.source, one.target, one.bytes) for one in sent if one.bytes > 1)

    def test_a_ring_leaves_each_node_through_all_its_cards(self):
        """Three shards of 400 MB pass each hop, on two channels of two connections."""
        within = [(*pair, 600_000_000) for pair in ((0, 1), (1, 0), (2, 3), (3, 2))]
        between = [(*pair, 300_000_000) for pair in ((0, 2), (1, 3), (2, 0), (3, 1))] * 2
        assert self.data("all_gather", 400_000_000, range(4)) == sorted(within + between)

    def test_between_two_nodes_the_trees_send_each_byte_once_each_way(self):
        assert [one for one in self.data("all_reduce", 8 * 10**8, range(4)) if one[:2] == (0, 2)] == [
            (0, 2, 2 * 10**8)
        ] * 2

    def test_an_all_to_all_goes_straight_to_each_peer_and_on_rails_keeps_to_them(self):
        def from_first(**settings):
            return [one[1:] for one in self.data("all_to_all", 400, range(4), **settings) if not one[0]]

        assert from_first() == [(1, 100), (2, 50), (2, 50), (3, 50), (3, 50)]
        assert from_first(gpus_per_leaf=2, rails=True) == [(1, 200), *[(2, 50)] * 4]

    def test_no_message_has_2_gib(self):
        sent = NcclTraffic(network(), 4).of_send(0, 1, 4 * GIB + 2)
        assert [(one.bytes, one.after) for one in sent] == [(1431655766, ()), (1431655766, (0,)), (1431655766, (1,))]
        assert [one[2] for one in self.data("all_gather", 2 * GIB, [0, 1])] == [GIB] * 4


class TestRuns:
    def test_it_is_ended_once_all_ranks_have_finished(self, job, fake, tmp_path):
        """One signal to arrive, three round the ring, 1 MB, and two signals to end."""
        said = []
        result = simulate(job, backend="ns3", astra_sim=fake(), announce=said.append)
        assert result.astra_sim_step_us == pytest.approx(100 + 4 + 1001 + 2, abs=0.1) and result.step_us == 150
        assert is_gone(tmp_path) and said == [str(result.estimate)] and "2.0 MB of traffic through 1 switch" in said[0]
        assert {"ns3_collectives", "cluster_as_traced"} <= set(keys(result.notes))

    def test_a_crash_is_an_error_with_its_last_words(self, job, fake):
        with pytest.raises(ChakraError, match=r"status 3 before ranks 0-1 finished.\s.*no route"):
            simulate(job, backend="ns3", astra_sim=fake("crash"))

    def test_a_run_that_is_stuck_is_ended(self, job, fake, tmp_path, monkeypatch):
        monkeypatch.setattr(running, "_LEAST_PATIENCE", 0.2)
        with pytest.raises(ChakraError, match="ns-3 is stuck"):
            simulate(job, backend="ns3", astra_sim=fake("spin"))
        assert is_gone(tmp_path)

    @pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
    def test_it_does_not_outlive_the_command(self, job, fake, tmp_path, how):
        words = ["simulate", job, "--backend", "ns3", "--astra-sim", fake("spin")]
        command = subprocess.Popen(
            [sys.executable, "-m", "chakra_tools", *words],
            stderr=subprocess.PIPE,
            env=os.environ | {"TMPDIR": str(tmp_path)},
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )
        assert command.stderr.readline().startswith(b"ns-3 will take about 1 s")
        wait_until((tmp_path / "pid").exists)
        time.sleep(0.5)  # for its watcher to start
        command.send_signal(how)
        command.communicate()
        wait_until(lambda: is_gone(tmp_path))

    def test_a_send_of_over_4_gib_arrives_whole(self, fake, tmp_path):
        job = foreign_job(tmp_path / "job", [send(1, 1, 4_500_000_000)], [recv(1, 0, 4_500_000_000)])
        result = simulate(job, backend="ns3", astra_sim=fake())
        assert result.astra_sim_step_us == pytest.approx(4_500_003, abs=0.1) and "ns3_messages_cut" in keys(
            result.notes
        )

    def test_receives_with_one_tag_and_a_send_to_oneself(self, fake, tmp_path):
        """The sends take 11 each. Rank 1 posts its receives after 100, when both messages are there."""
        first = [foreign_node(0, us=1), send(1, 1, 10_000, us=0), send(2, 1, 10_000, (1,), us=0)]
        second = [foreign_node(1, us=100), recv(2, 0, 10_000, (1,), us=0), recv(3, 0, 10_000, (1,), us=0)]
        second += [send(4, 1, 64, (2, 3), us=0), recv(5, 1, 64, us=0), foreign_node(6, after=(5,), us=7)]
        job = foreign_job(tmp_path / "job", first, second)
        assert {"ns3_same_tag", "ns3_own_send"} <= {warning.code for warning in check_job(job).warnings}
        result = simulate(job, backend="ns3", astra_sim=fake())
        assert result.astra_sim_step_us == pytest.approx(107, abs=0.1) and "ns3_own_sends" in keys(result.notes)

    def test_an_empty_send_is_refused(self, fake, tmp_path):
        job = foreign_job(tmp_path / "job", [send(1, 1, 0)], [recv(1, 0, 0)])
        assert "empty transfer" in chakra("simulate", job, "--backend", "ns3", "--astra-sim", fake(), status=1)
        assert not (tmp_path / "pid").exists()

    def test_what_cannot_fit_is_refused(self, job, fake, tmp_path, monkeypatch):
        monkeypatch.setattr(resource, "getrlimit", lambda _: (64, 64))
        monkeypatch.setattr(resource, "setrlimit", lambda *_: None)
        with pytest.raises(ChakraError, match="keep 4 files open"):
            simulate(job, backend="ns3", astra_sim=fake())
        monkeypatch.setattr(running, "available_memory", lambda: 10**7)
        with pytest.raises(ChakraError, match=r"need 34\.0 MB of memory, and this machine has 10\.0 MB"):
            simulate(job, backend="ns3", astra_sim=fake())
        assert not (tmp_path / "pid").exists()

    def test_our_step_is_predicted_for_the_flags_and_for_hashing(self, fake, tmp_path):
        job = planned(tmp_path)
        flags = "--gpus-per-leaf", 2, "--oversubscription", 2
        result = chakra_json("simulate", job, *flags, "--backend", "ns3", "--astra-sim", fake(), "-o", tmp_path / "run")
        hashed = load(job).replay(WhatIf(gpus_per_leaf=2, oversubscription=2, routing="ecmp")).step_us
        assert result["step_us"] == pytest.approx(hashed, rel=1e-3) and hashed > load(job).replay().step_us
        assert "routing_hashed" in [note["key"] for note in result["notes"]] and result["estimate"]["switches"] == 17
        assert load(tmp_path / "run").replay().step_us == pytest.approx(result["astra_sim_step_us"], rel=0.01)

    def test_only_the_typical_steps_bytes_are_sent(self, fake, tmp_path):
        """Each rank sends 1,024 bytes in a step, and there are six signals. In another step there are just two."""
        job = three_steps(tmp_path)
        one, every = (simulate(job.prefix, backend="ns3", astra_sim=fake(), all_steps=flag) for flag in (False, True))
        assert (one.estimate.traffic_bytes, every.estimate.traffic_bytes) == (2054 + 2 * 2, 3 * 2054)
        assert "ns3_other_steps" in keys(one.notes) and "ns3_other_steps" not in keys(every.notes)
        assert one.astra_sim_window_us > every.astra_sim_window_us + 150

    def test_written_files_run_by_hand(self, job, fake, tmp_path):
        written = chakra_json("simulate", job, "--backend", "ns3", "--write", tmp_path / "by hand")
        assert written["command"] == f"sh '{tmp_path}/by hand/run.sh' {NS3_PROGRAM}"
        done = subprocess.run(["sh", tmp_path / "by hand" / "run.sh", fake()], capture_output=True, text=True)
        assert done.stdout.count("finished, 1107") == 2 and is_gone(tmp_path)
        assert "exists already" in chakra("simulate", job, "--backend", "ns3", "--write", tmp_path, status=1)
        assert "with --backend ns3" in chakra("simulate", job, "--write", tmp_path / "other", status=2)


class TestCheck:
    @pytest.fixture
    def job(self, tmp_path):
        return planned(tmp_path, gpus_per_leaf=4)

    def faults_after(self, job, name, old, new):
        path = Path(f"{job}.{name}")
        assert check_job(job).ok and old in path.read_text()
        path.write_text(path.read_text().replace(old, new, 1))
        return [fault.code for fault in check_job(job).faults]

    @pytest.mark.parametrize(
        ("name", "old", "new", "codes"),
        [
            ("ns3/logical.json", '"]', '", "1"]', ["system_dimensions"] * 4),
            ("ns3/logical.json", '["', '["1', ["logical_size", "topology_size"]),
            ("ns3/logical.json", "logical-dims", "dims", ["ns3_unreadable"]),
            ("ns3/topology.txt", "26 18", "25 18", ["topology_size"]),
            ("ns3/topology.txt", "\n8 9", "\n7 9", ["topology_size"]),
            ("ns3/topology.txt", "18 32", "18 33", ["ns3_unreadable"]),
            ("ns3/system.json", '"ring"', '"ring", "ring"', ["system_dimensions"]),
            ("system.json", '"ring"', '"ring", "ring"', ["system_dimensions"]),
            ("system.json", "{", "", ["system_unreadable"]),
        ],
    )
    def test_files_that_disagree(self, job, name, old, new, codes):
        assert self.faults_after(job, name, old, new) == codes

    def test_the_folder_is_written_anew_for_a_job_with_no_topology(self, job, tmp_path):
        assert (tmp_path / "job.ns3" / "topology.txt").read_text().startswith("26 18 32\n")
        assert check_job(planned(tmp_path)).ok
        assert (tmp_path / "job.ns3" / "topology.txt").read_text().startswith("21 13 24\n")

    @pytest.mark.parametrize(
        ("comm_type", "size", "warns"), [(0, 4 * GIB - 2, False), (0, 4 * GIB, True), (2, 2 * GIB, True)]
    )
    def test_a_message_of_2_gib_is_warned_of(self, tmp_path, comm_type, size, warns):
        nodes = [foreign_node(1, COLLECTIVE, comm_type=comm_type, comm_size=size)]
        result = check_job(foreign_job(tmp_path / "large", nodes, nodes))
        assert result.ok and [warning.code for warning in result.warnings] == ["ns3_message_size"] * warns


@pytest.mark.skipif(not shutil.which(NS3_PROGRAM), reason="ASTRA-sim's ns-3 backend is not on the PATH")
class TestTheRealOne:
    def test_a_send_takes_its_bytes_over_the_cards_rate(self, tmp_path):
        job = foreign_job(tmp_path / "job", [send(1, 1, 10**7)], [recv(1, 0, 10**7)])
        result = simulate(job, backend="ns3", cluster=Cluster(1, 100, 10))
        assert result.astra_sim_step_us == pytest.approx(1000, rel=0.02)

    @pytest.mark.parametrize("settings", [{"rails": True}, {"gpus_per_pod": 4, "placement": "scattered"}])
    def test_it_agrees_with_our_replay(self, tmp_path, settings):
        assert abs(simulate(planned(tmp_path, pp=2, gpus_per_leaf=2, **settings), backend="ns3").change) < 0.15
