"""Switches, the flows of NCCL's algorithms on them, and max-min fair rates. Loads count in network cards."""

import json

import numpy as np
import pytest

from chakra_tools import ChakraError, Cluster, WhatIf
from chakra_tools.hardware.cluster import network_of
from chakra_tools.hardware.collective_time import Network, Placement, collective_time
from chakra_tools.hardware.flows import Pattern, Routes, Visits, fair_rates
from chakra_tools.hardware.topology import Switches, Topology


def switches(ranks, per_node=4, **settings):
    return Switches(network_of(None, Cluster(per_node, **settings)).topology, ranks)


def busiest(ranks, pattern, groups=None, per_node=4, **settings):
    """The mean over the hashes of the fullest link above the leaves, and above the spines."""
    routes = Routes(switches(ranks, per_node, **settings), np.array(groups or [range(ranks)]))
    return routes.busiest(pattern).mean(axis=0).tolist()


def test_a_leaf_holds_gpus_in_a_row_or_one_rail_of_several_nodes():
    gpus = np.arange(16)
    assert switches(16, gpus_per_leaf=8).leaf_of(gpus).tolist() == [0] * 8 + [1] * 8
    assert switches(16, gpus_per_leaf=2, rails=True).leaf_of(gpus).tolist() == [0, 1, 2, 3] * 2 + [4, 5, 6, 7] * 2


def test_the_ratios_give_the_numbers_of_spines_and_cores():
    tree = switches(128, gpus_per_leaf=8, oversubscription=2, gpus_per_pod=32, pod_oversubscription=4)
    assert (tree.leaves, tree.pods, tree.spines, tree.cores, tree.leaf_rate, tree.pod_rate) == (16, 4, 4, 1, 1, 1)
    uneven = switches(16, gpus_per_leaf=8, oversubscription=3)
    assert (uneven.spines, uneven.leaf_rate) == (3, pytest.approx(8 / 9))  # 8/3 cards in all


@pytest.mark.parametrize(
    ("settings", "gpus"),
    [
        ({"placement": "scattered"}, [0, 2, 4, 6, 1, 3, 5, 7]),
        ({"placement": "scattered-nodes", "gpus_per_leaf": 4}, [0, 1, 4, 5, 2, 3, 6, 7]),
        ({"placement": "scattered-nodes", "gpus_per_leaf": 2, "gpus_per_pod": 4}, [0, 1, 4, 5, 2, 3, 6, 7]),
        ({"placement": "12-15, 0 1 2 3 20"}, [12, 13, 14, 15, 0, 1, 2, 3]),
    ],
)
def test_a_placement_gives_each_rank_a_gpu(settings, gpus):
    assert switches(8, 2, **settings).position.tolist() == gpus


def test_a_ring_leaves_each_leaf_once_on_each_channel():
    # Four channels leave through the 8 / 4 uplinks. With one node below a leaf, they have 4 / 4.
    assert busiest(16, Pattern.RING, gpus_per_leaf=8, oversubscription=4) == [2, 0]
    assert busiest(16, Pattern.RING, gpus_per_leaf=4, oversubscription=4) == [4, 0]
    assert busiest(16, Pattern.RING, gpus_per_leaf=8, oversubscription=4, placement="scattered-nodes") == [4, 0]


def test_on_rails_a_ring_stays_below_its_leaves_until_it_outgrows_them():
    assert busiest(16, Pattern.RING, gpus_per_leaf=4, oversubscription=4, rails=True) == [0, 0]
    assert busiest(32, Pattern.RING, gpus_per_leaf=4, oversubscription=4, rails=True) == [1, 0]


def test_a_pods_uplinks_carry_what_leaves_the_pod():
    # A pod has 2 leaves with 2 uplinks each. At 4:1 that leaves one card's worth for the ring's 4 channels.
    settings = {"gpus_per_leaf": 4, "oversubscription": 2, "gpus_per_pod": 8, "pod_oversubscription": 4}
    assert busiest(32, Pattern.RING, **settings) == [2, 4]


def test_an_all_to_all_sends_out_of_its_leaf_in_proportion_to_the_peers_there():
    # Each of 8 GPUs has 12 peers on other nodes, and 8 of those are below the other leaf.
    assert busiest(16, Pattern.ALL_TO_ALL, gpus_per_leaf=8, oversubscription=4)[0] == pytest.approx(
        8 * 8 / 12 / 2, 1e-4
    )
    # A leaf has half a node, and nothing goes to the other half.
    assert busiest(16, Pattern.ALL_TO_ALL, gpus_per_leaf=2, oversubscription=2)[0] == 2
    # On rails the data changes its rail within the node. 4 of each GPU's 7 other nodes are below another leaf.
    assert busiest(16, Pattern.ALL_TO_ALL, gpus_per_leaf=4, oversubscription=4, rails=True)[0] == 0
    on_rails = busiest(32, Pattern.ALL_TO_ALL, gpus_per_leaf=4, oversubscription=4, rails=True)
    assert on_rails[0] == pytest.approx(4 * 4 / 7, 1e-4)


def test_like_groups_load_the_uplinks_together():
    rails = [range(gpu, 16, 4) for gpu in range(4)]
    assert busiest(16, Pattern.RING, rails[:1], gpus_per_leaf=4, oversubscription=4) == [1, 0]
    assert busiest(16, Pattern.RING, rails, gpus_per_leaf=4, oversubscription=4) == [4, 0]


@pytest.mark.parametrize(
    ("nodes", "edges"),
    [
        (2, [(1, 0), (0, 1)]),
        (4, [(1, 2), (2, 0), (3, 2), (2, 1), (1, 3), (0, 1)]),
        (5, [(1, 2), (2, 4), (3, 2), (4, 0), (2, 3), (3, 0), (4, 3), (0, 1)]),
    ],
)
def test_the_second_tree_is_the_first_one_mirrored_or_shifted(nodes, edges):
    children, parents = Visits(np.arange(nodes)[np.newaxis], 1).trees()
    assert list(zip(children.tolist(), parents.tolist(), strict=True)) == edges


def test_a_tree_loads_a_leaf_by_the_edges_that_leave_it():
    # Of the six edges among four nodes, all but 3-2 and 0-1 join the two leaves. Each takes a quarter of a card.
    assert busiest(4, Pattern.TREE, per_node=1, gpus_per_leaf=2, oversubscription=2) == [1, 0]
    assert busiest(2, Pattern.TREE, per_node=1, gpus_per_leaf=1, oversubscription=2) == [2, 0]


@pytest.mark.parametrize(
    ("link_speed", "load"),
    [("leaf0-spine1=0", 4 / 3), ("leaf1-spine1=0.5", 4 / 3.5), ("leaf0=0.5", 2), ("spine2=0", 4 / 3),
     ("leaf0-spine0=0 leaf1-spine1=0", 2)],
)  # fmt: skip
def test_adaptive_routing_spreads_over_what_is_left_of_the_paths(link_speed, load):
    assert busiest(8, Pattern.RING, gpus_per_leaf=4, link_speed=link_speed)[0] == pytest.approx(load, 1e-4)


def test_a_failed_link_to_a_core_leaves_the_others():
    pairs = [(gpu, 4 + gpu) for gpu in range(4)]
    settings = {"per_node": 2, "gpus_per_leaf": 2, "gpus_per_pod": 4}
    assert busiest(8, Pattern.SEND, pairs, **settings) == [1, 1]
    assert busiest(8, Pattern.SEND, pairs, link_speed="spine1-core3=0", **settings)[1] == pytest.approx(4 / 3, 1e-4)
    assert busiest(8, Pattern.SEND, pairs, link_speed="pod1=0.25", **settings)[1] == 4


def test_hashed_connections_collide_as_often_as_chance_has_it():
    # Four connections of half a card on two links: the fuller has 2, 3 or 4 of them in 6, 8 and 2 cases of 16.
    pairs = [(0, 2), (1, 3)]
    routes = Routes(switches(4, 2, gpus_per_leaf=2, routing="ecmp"), np.array(pairs))
    loads = routes.busiest(Pattern.SEND)[:, 0]
    assert set(loads.tolist()) == {1, 1.5, 2}
    assert loads.mean() == pytest.approx((6 * 1 + 8 * 1.5 + 2 * 2) / 16, abs=0.1)
    assert busiest(4, Pattern.SEND, pairs, 2, gpus_per_leaf=2, routing="ecmp")[0] == loads.mean()
    assert busiest(4, Pattern.SEND, pairs, 2, gpus_per_leaf=2, routing="ecmp", link_speed="spine0=0")[0] == 2


def test_very_many_hashed_connections_spread_as_they_would_one_by_one():
    # 32 x 992 x 2 connections leave each leaf over 32 links, so a link's load has a deviation of 2.2% of its mean.
    routes = Routes(switches(1024, 8, gpus_per_leaf=32, routing="ecmp"), np.arange(1024)[np.newaxis])
    first = routes.switches.first_link
    loads = routes.loads(Pattern.ALL_TO_ALL)[:, first["leaf_up"] : first["leaf_down"]]
    assert loads.mean() == pytest.approx(992 / 1016, 1e-4)
    assert loads.std() / loads.mean() == pytest.approx((31 / 32 / (992 * 2)) ** 0.5, 0.05)


def test_fair_rates_give_what_one_user_cannot_take_to_the_others():
    loads = np.array([[[1, 0], [1, 2], [0, 2]]], float)  # the second link has half the rate
    assert fair_rates(loads, np.ones((1, 3)), np.ones(3))[0] == pytest.approx([0.75, 0.25, 0.25])
    assert fair_rates(loads, np.array([[0.5, 1, 0.1]]), np.ones(3))[0] == pytest.approx([0.5, 0.4, 0.1])
    assert fair_rates(loads[:, :2, :1], np.ones((1, 2)), np.array([3.0, 1]))[0] == pytest.approx([0.75, 0.25])


@pytest.mark.parametrize(
    ("kind", "settings", "time_us"),
    [
        ("reduce_scatter", {"oversubscription": 4}, 4 * 7e9 / 8 / 4 / 9500),
        ("reduce_scatter", {"link_speed": "card5=0.5"}, 2 * 7e9 / 8 / 4 / 9500),
        ("reduce_scatter", {"link_speed": "node1=0.5", "oversubscription": 4}, 4 * 7e9 / 8 / 4 / 9500),
        ("reduce_scatter", {"link_speed": "nvlink2=0.01"}, 7e9 / 8 / (3000 * 0.75)),
        ("all_to_all", {"oversubscription": 2}, 2 * 0.5e9 / 9500),
    ],
)
def test_a_collective_goes_at_the_pace_of_its_busiest_link(paper_network, kind, settings, time_us):
    network = Network("a100", 4, 300, 10, 0, topology=Topology(4, 4, **settings))
    time = collective_time(network, kind, 1e9, Placement.together([range(8)], network, 8))
    assert time.total() == pytest.approx(time_us, rel=1e-3)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"gpus_per_leaf": 8, "gpus_per_pod": 12}, "does not hold whole leaves"),
        ({"gpus_per_leaf": 2, "gpus_per_pod": 4, "rails": True}, "multiple of 8"),
        ({"pod_oversubscription": 2}, "has no pods"),
        ({"oversubscription": 0}, "oversubscription cannot be 0"),
        ({"routing": "random"}, "adaptive or ecmp"),
        ({"placement": "0-3,3-14"}, "puts 2 ranks on GPU 3"),
        ({"placement": "0-7"}, "GPUs for 8 ranks, and the job has 16"),
        ({"placement": "7-0"}, "goes down"),
        ({"link_speed": "cable3=1"}, "names no link"),
        ({"link_speed": "card3-spine1=1"}, "names no link"),
        ({"link_speed": "card3=-1"}, "gives no speed"),
        ({"link_speed": "card3=1 card3=2"}, "two speeds"),
        ({"link_speed": "card16=0.5"}, "from 0 to 15"),
        ({"link_speed": "leaf0=0.5"}, "--gpus-per-leaf makes more"),
        ({"link_speed": "leaf0-spine8=0", "gpus_per_leaf": 8}, "from 0 to 7"),
        ({"link_speed": "card3=0"}, "through card3, which has failed"),
        ({"link_speed": "leaf1=0", "gpus_per_leaf": 8}, "No path is left"),
    ],
)
def test_a_cluster_that_cannot_be_is_refused(settings, cause):
    with pytest.raises(ChakraError, match=cause):
        busiest(16, Pattern.RING, **settings)


def test_a_cluster_file_has_the_switches_and_flags_outrank_it(tmp_path):
    (tmp_path / "gpus.txt").write_text("\ufeff# the first job\r\n8\r\n9\r\n0-1\r\n")
    file = {"oversubscription": "3:2", "rails": True, "placement": "gpus.txt", "link_speed": {"Leaf1": 0.5}}
    (tmp_path / "cluster.json").write_text(json.dumps(file))
    assert WhatIf(cluster=tmp_path / "cluster.json", rails=False).target_cluster.given() == {
        "oversubscription": 1.5,
        "rails": False,
        "placement": "8-9,0-1",
        "link_speed": "leaf1=0.5",
    }
    assert WhatIf(placement=[3, 4, 0]).target_cluster.placement == "3-4,0"
    with pytest.raises(ChakraError, match="placement cannot be"):  # a graph's metadata must never name a file to read
        Cluster(placement=str(tmp_path / "gpus.txt"))
