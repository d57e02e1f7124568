"""The nodes and the range that graphs without durations get. The toy GPU does 1e11 FLOPs in a millisecond."""

from dataclasses import replace

import pytest
from helpers import foreign_job, foreign_node, gpu_file
from tables import counts

from chakra_tools import ChakraError, load
from chakra_tools.et.loading import read_source
from chakra_tools.hardware.cluster import UNSPECIFIED
from chakra_tools.hardware.gpu import gpu_named
from chakra_tools.job.kinds import COLLECTIVE, RECV, SEND
from chakra_tools.predict import untimed


def computing(number, flops=None, size=None, after=(), us=0, host=False):
    node = foreign_node(number, after=after, us=us, name=f"n{number}", host=host)
    node.num_ops, node.tensor_size = flops, size
    return node


def communicating(number, kind, after=(), **comm):
    return foreign_node(number, kind, after, us=0, name=f"n{number}", **comm)


@pytest.fixture
def timed(tmp_path, monkeypatch):
    """A comm op takes a microsecond for each byte at 1 GB/s."""

    class Time(float):
        total = float.__float__

    def paper_time(network, kind, size, placement):
        return Time(size / (network.inter if placement.crosses_nodes else 1))

    monkeypatch.setattr(untimed, "collective_time", paper_time)
    gpu = gpu_named(gpu_file(tmp_path, "toy", attained={"bfloat16": 1}))

    def graphs_of(*ranks, groups=None, **cluster):
        job = load(foreign_job(tmp_path / "job", *ranks, groups=groups))._job
        return untimed.timed_graphs(job, gpu, replace(UNSPECIFIED, **cluster))

    return graphs_of


def described(graph):
    return [(node.id, node.name, node.lane, round(node.start / 1000), round(node.end / 1000)) for node in graph.nodes]


def test_each_sort_of_node_gets_a_stream_within_a_step_that_launches_and_awaits_them_all(timed):
    sender = [
        computing(1, us=100),
        communicating(2, SEND, [1], comm_dst=1, comm_size=40, comm_tag=0),
        computing(4, us=30, after=[2, 1]),
        computing(3, us=20, host=True, after=[1]),
    ]
    graphs = timed(sender, [communicating(1, RECV, comm_src=0, comm_size=40, comm_tag=0)])
    graph = read_source(graphs.sources[0])
    assert sorted(described(graph)) == [
        (1, "n1", 1, 0, 100),
        (2, "n2", 2, 100, 140),
        (3, "n3", 0, 100, 120),
        (4, "n4", 1, 140, 170),
        (5, "ProfilerStep#1", 1, 0, 170),
        (6, "[launch]", 1, 0, 0),
        (7, "cudaDeviceSynchronize", 1, 0, 170),
        (8, "[end]", 1, 170, 170),
    ]
    by_id = {node.id: node for node in graph.nodes}
    assert [number for number, node in sorted(by_id.items()) if node.on_host] == [5, 6, 7, 8]
    assert (by_id[4].after, [edge.source for edge in by_id[4].edges]) == ((1,), [6, 2])
    assert (sorted(edge.source for edge in by_id[7].edges), by_id[7].duration) == ([2, 3, 4], 0)
    assert described(read_source(graphs.sources[1]))[2] == (1, "n1", 3, 0, 140)
    assert [(info.rank, info.world_size, info.profiled, info.steps) for info in graphs.infos] == [
        (rank, 2, length, (1,)) for rank, length in enumerate((170_000, 140_000))
    ]
    assert graph.info.profiling.removed and counts(graph.info.account.notes) == {"durations_kept": 3}


def test_a_node_is_a_matmul_beyond_sixteen_flops_for_a_byte_and_takes_what_bounds_it(timed):
    costs = [(10**11, None), (None, 10**9), (1600, 100), (1601, 100), (1, 0), (0, 1), (None, None)]
    graph = read_source(timed([computing(number, *cost) for number, cost in enumerate(costs, 1)]).sources[0])
    nodes = sorted((node for node in graph.nodes if not node.on_host), key=lambda node: node.id)
    assert [node.kernel.family for node in nodes[:4]] == ["matmul", "elementwise", "elementwise", "matmul"]
    assert [(node.num_ops, node.tensor_size) for node in nodes[:2]] == [(10**11, 1), (1, 10**9)]
    assert [node.duration for node in nodes[:2]] == pytest.approx([10**6] * 2, rel=0.001)
    assert counts(graph.info.account.notes) == {"nodes_without_cost": 1}


@pytest.mark.parametrize(
    ("cluster", "size", "extremes"),
    [
        ({}, 1000, (1000 / 1.15, 1000 * 1.15)),
        ({"gpus_per_node": 1, "inter_node_bandwidth": 2}, 2000, (1000 / 1.35, 1000 * 1.35)),
        ({"gpus_per_node": 1}, 50_000, (1000 / 2 / 1.35, 1000 * 4 * 1.35)),  # the usual bandwidth is 50 GB/s
    ],
)
def test_the_range_has_all_models_err_the_same_way_and_given_durations_stay(timed, cluster, size, extremes):
    def nodes():
        reduce = communicating(3, COLLECTIVE, [2], comm_size=size, pg_name="1")
        return [computing(1, 10**11), computing(2, us=1000, after=[1]), reduce]

    account = timed(nodes(), nodes(), groups={"1": [0, 1]}, **cluster).infos[0].account
    expected = (1000 / 1.2 + 1000 + extremes[0]) / 3000, (1000 * 1.2 + 1000 + extremes[1]) / 3000
    assert account.step_range == pytest.approx(expected, abs=0.0001)
    assert ("inter_node_bandwidth" in counts(account.notes)) == (size == 50_000)


def test_a_collective_alone_is_timed_and_that_of_one_rank_takes_no_time(timed):
    def nodes(rank):
        sizes = {"1": 70, str(2 + rank): 500}
        return [communicating(int(group), COLLECTIVE, comm_size=size, pg_name=group) for group, size in sizes.items()]

    assert timed(nodes(0), nodes(1), groups={"1": [0, 1], "2": [0], "3": [1]}).infos[0].profiled == 70_000


def test_a_send_of_no_bytes_has_a_size(timed):
    sender = [computing(1, us=100), communicating(2, SEND, [1], comm_dst=1, comm_size=0, comm_tag=0)]
    graphs = timed(sender, [communicating(1, RECV, comm_src=0, comm_size=0, comm_tag=0)])
    assert [info.profiled for info in graphs.infos] == [100_000, 100_000]


def test_graphs_with_nothing_to_go_by_are_refused(timed):
    with pytest.raises(ChakraError, match="no durations, no FLOPs and no sizes"):
        timed([computing(1)])


@pytest.mark.parametrize("comm", [{"comm_dst": 1}, {"comm_size": 8}])
def test_a_send_without_a_size_or_a_peer_is_refused(timed, comm):
    with pytest.raises(ChakraError, match="has no size, peer or known group"):
        timed([communicating(1, SEND, **comm)], [computing(1, 1)])
