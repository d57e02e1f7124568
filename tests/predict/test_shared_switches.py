"""Transfers that meet on a leaf's uplink. Each node of two GPUs has a leaf, whose uplink is as fast as one card."""

from types import SimpleNamespace

import numpy as np
import pytest

from chakra_tools import ChakraError, Cluster
from chakra_tools.hardware.cluster import network_of
from chakra_tools.hardware.collective_time import Placement
from chakra_tools.hardware.flows import Pattern, routes_of
from chakra_tools.hardware.topology import Switches
from chakra_tools.job.comm import CommOp
from chakra_tools.predict import neighbours
from chakra_tools.predict.like_groups import Party, like_groups
from chakra_tools.predict.modelled_collectives import LEVELS, Links, Message, ModelledCollectives, model_collectives
from chakra_tools.predict.program.whole_job import _messages
from chakra_tools.predict.shared_switches import Bursts, Demands, SharedSwitches, Traffic, time_lost


def tree(**settings):
    cluster = Cluster(2, **{"gpus_per_leaf": 2, "oversubscription": 2} | settings)
    return Switches(network_of(None, cluster).topology, 8)


TREE = tree()


def bursts_of(*sends, rate=1.0, switches=TREE):
    """A send is its sender, its receiver, its start and its end."""
    traffic = [Traffic(routes_of(switches, [send[:2]]), Pattern.SEND, rate) for send in sends]
    return Bursts(traffic, *(np.array([send[at] for send in sends], float) for at in (2, 3)))


@pytest.mark.parametrize(
    ("sends", "options", "lost"),
    [
        ([(0, 2, 0, 100), (1, 3, 0, 100)], {}, [50, 50]),
        ([(0, 2, 0, 100), (1, 3, 60, 300)], {}, [20, 20]),
        ([(0, 2, 0, 1), (1, 3, 0.5, 2)], {}, [0.25, 0.25]),
        ([(0, 2, 0, 100), (1, 3, 100, 200)], {}, [0, 0]),
        ([(0, 2, 0, 100), (3, 1, 0, 100)], {}, [0, 0]),
        ([(0, 2, 0, 100), (1, 3, 0, 100), (4, 6, 0, 100)], {}, [50, 50, 0]),
        ([(0, 2, 0, 100), (1, 3, 10, 30), (1, 3, 50, 90)], {}, [30, 10, 20]),
        ([(0, 2, 0, 100), (6, 4, 0, 100), (1, 5, 0, 100)], {}, [50, 50, 50]),  # the last one meets both others
        ([(0, 6, 0, 90), (2, 7, 0, 90), (4, 7, 0, 90)], {}, [60, 60, 60]),
        ([(0, 2, 0, 100), (1, 3, 0, 100)], {"rate": 0.5}, [0, 0]),
        ([(0, 2, 0, 100), (1, 3, 0, 100)], {"rate": 0.625}, [20, 20]),
        ([(0, 2, 0, 100), (1, 3, 0, 100)], {"switches": tree(oversubscription=4)}, [50, 50]),
        ([(0, 2, 0, 100), (1, 3, 0, 100)], {"switches": tree(oversubscription=4 / 3)}, [25, 25]),
        ([(0, 2, 0, 100), (1, 3, 0, 100)], {"switches": tree(oversubscription=40)}, [50, 50]),
        ([(0, 2, 0, 100), (0, 3, 0, 100)], {}, [0, 0]),  # their card holds them up, which is counted elsewhere
    ],
)
def test_sends_lose_time_while_they_overfill_an_uplink(sends, options, lost):
    assert time_lost(bursts_of(*sends, **options), "mean").tolist() == pytest.approx(lost, abs=1e-4)


@pytest.mark.parametrize(("luck", "least", "most"), [("best", 0, 0), ("mean", 1, 49), ("worst", 50, 50)])
def test_what_hashed_sends_lose_depends_on_their_luck(luck, least, most):
    """Each has two connections on two uplinks. At worst all four take one, and alone a send takes half that time."""
    bursts = bursts_of((0, 2, 0, 100), (1, 3, 0, 100), switches=tree(oversubscription=1, routing="ecmp"))
    assert all(least <= lost <= most for lost in time_lost(bursts, luck).round(3))


def job_of(ranks, kinds=None, ends=None, sizes=None, traced=None):
    """Only comm ops. Each has its rank."""
    traced = traced or tuple(sorted(set(ranks)))
    count = len(ranks)
    records = list(map(CommOp, kinds or ["send"] * count, sizes or [8] * count))
    rank_index, end = np.searchsorted(traced, ranks), np.array(ends or [0] * count)
    return SimpleNamespace(
        ranks=traced,
        offsets=np.zeros(len(traced), int),
        comm_ops=SimpleNamespace(node=np.arange(count), records=records),
        nodes=SimpleNamespace(rank_index=rank_index.__getitem__, end=end.__getitem__),
    )


def shared(pairs, ranks, kinds=None, latency=0, latency_share=0, rate=1, switches=TREE):
    routes = [routes_of(switches, [pair]) for pair in pairs]
    columns = (np.full(len(pairs), value) for value in (Pattern.SEND, rate, latency, latency_share))
    return SharedSwitches(job_of(ranks, kinds), Demands(np.arange(len(pairs)), routes, *columns), "mean")


@pytest.mark.parametrize(("latency", "latency_share", "lost"), [(0, 0.5, 500), (200, 0.5, 400), (600, 0.4, 300)])
def test_bytes_move_only_after_the_latency_and_a_receive_fares_as_its_send(latency, latency_share, lost):
    switches = shared([(0, 2), (1, 3), (0, 2)], [0, 1, 2], ["send", "send", "recv"], latency, latency_share)
    times = np.array([1000.0, 1000, 9000, 1000]), np.full(4, 1000)
    assert switches.slowdowns(*times).tolist() == pytest.approx([1000 / (1000 - lost)] * 3 + [1], rel=1e-5)


def test_a_rate_is_kept_to_within_a_hundredth():
    switches = shared([(0, 2), (1, 3)], [0, 1], rate=0.7)
    assert switches.slowdowns(np.full(2, 1000.0), np.full(2, 1000)).tolist() == pytest.approx([1.4] * 2, rel=0.01)


@pytest.mark.parametrize(
    ("settings", "level"), [({}, "leaves"), ({"gpus_per_pod": 4, "pod_oversubscription": 4}, "pods")]
)
def test_a_comm_op_that_the_switches_hold_up_is_limited_by_their_fullest_level(settings, level):
    switches = shared([(0, 4), (1, 5)], [0, 1], switches=tree(**settings))
    alone = {"latency": 0.2, "cards": 0.8}
    shares = np.array([[alone.get(name, 0) for name in LEVELS]] * 2)
    after = Links(np.ones(2, bool), np.ones(2), shares, switches).shares_after(np.array([2, 1.05]))
    assert by_level(after) == [{"latency": 0.1, level: 0.9}, alone]


def by_level(shares):
    return [{name: share for name, share in zip(LEVELS, row, strict=True) if share} for row in shares.round(6).tolist()]


def test_a_comm_ops_time_goes_to_latency_and_to_the_link_that_is_slowest_for_it():
    """Each takes 100 ns by its first algorithm. The second has less latency or less transfer, but takes longer."""
    within = [[80, 10, 10, 80, 80], [0, 0, 0, 0, 0]]
    between = [[0, 80, 80, 0, 0], [200, 70, 200, 200, 200]]
    latency = [[20] * 5, [1, 40, 1, 1, 1]]
    wire, on_cards = [[0, 40, 30, 0, 0]] * 2, [[0, 80, 60, 0, 0]] * 2
    times = map(np.array, (within, between, latency, wire, on_cards, [[Pattern.SEND] * 5] * 2, [10, 30, 20, 20, 20]))
    placements = Placement(2, 1, 2), Placement(2, 2, 1, routes_of(TREE, [(0, 2)]))
    messages = [Message("send", 8, placement) for placement in placements]
    message = np.array([0, 1, 1, 0, 0])
    modelled = ModelledCollectives(*times, message == 1, message, messages, "mean")
    links = modelled.links(job_of([0] * 5), np.arange(5) < 4, slowdown_in_node=np.array([1, 1, 1, 4, 1.05]))
    assert links.load.tolist() == pytest.approx([0.9, 0.7, 0.6, 0.8, 0])
    assert by_level(links.shares) == [
        {"latency": 0.2, "node": 0.8},
        {"latency": 0.3, "cards": 0.7},
        {"latency": 0.2, "leaves": 0.8},
        {"latency": 0.05, "node": 0.95},
        {"latency": 0.2, "node": 0.8},
    ]
    demands = links.switches.demands
    assert (demands.rows.tolist(), demands.rate.tolist()) == ([1, 2], [0.5, 0.5])
    assert (demands.latency.tolist(), demands.latency_share.tolist()) == ([20, 20], [0.2, 0.2])


NETWORK = network_of(None, Cluster(2, 100, 10, gpus_per_leaf=2, oversubscription=2))


def test_a_comm_op_without_its_bytes_takes_as_long_as_an_empty_one():
    placement = Placement.together([(0, 2)], NETWORK, 8)
    modelled = model_collectives(NETWORK, [Message("send", size, placement) for size in (0, 10**9)])
    assert modelled.empty.tolist() == pytest.approx([modelled.total()[0]] * 2)


@pytest.mark.parametrize(
    ("comm", "in_step", "groups"),
    [
        (CommOp("send", 8, "a", peer=4), (), [(0, 4), (1, 5)]),
        (CommOp("recv", 8, "a", peer=4), (), [(4, 0), (5, 1)]),
        (CommOp("all_reduce", 8, "a"), (), [(0, 2), (1, 3)]),
        (CommOp("all_reduce", 8, "a"), ("tensor",), [(0, 2), (1, 3), (4, 6)]),
    ],
)
def test_a_representatives_comm_op_runs_beside_those_of_the_ranks_that_it_stands_for(comm, in_step, groups):
    members = {"a": (0, 2), "b": (1, 3), "c": (4, 6), "d": (0, 4)}
    named = {
        name: SimpleNamespace(name=name, ranks=ranks, description="data" if name == "d" else "tensor")
        for name, ranks in members.items()
    }
    rank_map = SimpleNamespace(representatives=[0, 0, 2, 2, 4, 4, 6, 6], groups=named, group_on=lambda *_: named["b"])
    job = SimpleNamespace(comm_ops=SimpleNamespace(records=[comm], node=[0]), ranks_of=list)
    assert _messages(job, rank_map, NETWORK, in_step) == [(comm.kind, 8, Placement.together(groups, NETWORK, 8))]


def step_of(period, *sends):
    return neighbours._Step(period, np.arange(len(sends)), bursts_of(*sends))


def test_a_step_repeats_from_one_turn_before_the_start_to_one_after_the_horizon():
    bursts, turns = step_of(100, (0, 2, 10, 30)).repeated(250, delay=0.5)
    assert (turns, len(bursts.traffic)) == (5, 5)
    assert (bursts.start.tolist(), bursts.end.tolist()) == ([-40, 60, 160, 260, 360], [-20, 80, 180, 280, 380])


@pytest.mark.parametrize(
    ("second", "stagger", "lost"),
    [
        (step_of(100, (1, 3, 0, 40)), 0, [20, 20]),
        (step_of(100, (1, 3, 0, 40)), 0.1, [15, 15]),
        (step_of(100, (1, 3, 0, 40)), 0.5, [0, 0]),
        (step_of(100, (1, 3, 0, 40)), 0.8, [10, 10]),
        (step_of(50, (1, 3, 0, 40)), 0, [20, 10]),  # only every other turn of it meets the first job
    ],
)
def test_jobs_lose_time_to_each_other_where_their_turns_overlap(second, stagger, lost):
    found = neighbours._time_lost([step_of(100, (0, 2, 0, 40)), second], stagger, "mean")
    assert [with_all.item() for with_all, _ in found] == pytest.approx(lost)
    assert [alone.item() for _, alone in found] == [0, 0]


def test_what_a_job_loses_to_itself_is_told_apart():
    own = step_of(100, (0, 2, 60, 130), (1, 3, 0, 40))  # the first send lasts into the next turn
    ((with_all, alone),) = neighbours._time_lost([own], 0, "mean")
    assert with_all.tolist() == alone.tolist() == [15, 15]


def test_slowdowns_that_alternate_settle_between_their_two_states(monkeypatch):
    """Six rounds go to 3, 1, 3, 1, 3 and 1. The next one goes half the way to 3, where it stays."""
    monkeypatch.setattr(
        neighbours, "slowed", lambda _, slowdown: SimpleNamespace(timing=SimpleNamespace(transfer=slowdown))
    )
    monkeypatch.setattr(neighbours, "_step_of", lambda _: step_of(100))
    monkeypatch.setattr(neighbours, "_time_lost", lambda *_: [(None, None)])
    monkeypatch.setattr(neighbours, "_slowdowns", lambda switches, step, transfer, *_: 4 - transfer)
    tenant = neighbours.Tenant(SimpleNamespace(job=SimpleNamespace(comm_ops=[None])), None, switches=True)
    assert neighbours.side_by_side([tenant])[0].slowdown.tolist() == [2]


def test_steps_that_are_too_unlike_in_length_are_refused():
    with pytest.raises(ChakraError, match=r"1,000,001 transfers in the longest step, and the limit is 1,000,000"):
        neighbours._time_lost([step_of(10**7, (0, 2, 0, 4)), step_of(10, (1, 3, 0, 4))], 0, "mean")


def test_a_comm_op_of_another_step_is_slowed_as_those_on_its_routes_are():
    switches = shared([(0, 2), (0, 2), (1, 3), (0, 2), (4, 6)], [0, 0, 1, 0, 4])
    step = neighbours._Step(10**7, np.arange(3), None)
    with_all, alone = np.array([[750, 0, 600], [0, 0, 200]]) * 1000
    slowdowns = neighbours._slowdowns(switches, step, np.array([1, 2, 1, 5, 5, 5]) * 10**6, with_all, alone)
    assert slowdowns.tolist() == pytest.approx([4, 1, 2, (4 + 2) / 3, 1, 1], rel=1e-5)


def groups_of(parties, world, **job):
    """Each party has one comm op of 100 ns, on its first rank."""
    ranks = [party.ranks[0] for party in parties]
    found = like_groups(job_of(ranks, **job), parties, np.arange(len(parties)), np.full(len(parties), 100), world)
    return [sorted(like.groups) for like in found]


@pytest.mark.parametrize(
    ("second", "job", "are_like"),
    [
        ((1, 3), {"ends": [500, 525]}, True),
        ((1, 3), {"ends": [500, 474]}, False),
        ((1, 3), {"sizes": [8, 9]}, False),
        ((1, 3), {"kinds": ["all_reduce", "all_gather"]}, False),
        ((1, 2), {}, False),
    ],
)
def test_groups_are_like_if_other_ranks_send_the_same_at_about_the_same_time(second, job, are_like):
    found = groups_of([Party((0, 2), False), Party(second, False)], 4, traced=(0, 1, 2, 3), **job)
    assert found == ([[(0, 2), second]] if are_like else [[(0, 2)], [second]])


def test_transfers_to_one_receiver_can_be_like():
    assert groups_of([Party((0, 2), True), Party((1, 2), True)], 3, traced=(0, 1, 2)) == [[(0, 2), (1, 2)]]


@pytest.mark.parametrize(
    ("parties", "world", "expected"),
    [
        ([(0, 1)], 6, [[(0, 1), (2, 3), (4, 5)]]),
        ([(0, 1)], 5, [[(0, 1), (2, 3)]]),
        ([(0, 3)], 6, [[(0, 3), (1, 4), (2, 5)]]),
        ([(2, 5)], 6, [[(0, 3), (1, 4), (2, 5)]]),
        ([(4, 5)], 8, [[(0, 1), (2, 3), (4, 5), (6, 7)]]),
        ([(0, 1), (4, 5)], 8, [[(0, 1), (2, 3)], [(4, 5), (6, 7)]]),
        ([(2, 3), (4, 7)], 8, [[(0, 1), (2, 3)], [(4, 7)]]),
        ([(0, 1), (4, 6)], 8, [[(0, 1), (2, 3)], [(4, 6), (5, 7)]]),
    ],
)
def test_a_rank_that_was_not_traced_does_as_the_last_traced_one_before_it(parties, world, expected):
    sizes = [8, 9][: len(parties)]
    assert groups_of([Party(ranks, False) for ranks in parties], world, sizes=sizes) == expected
