"""What one rank's comm ops tell of their peers, their sizes and their links. Times are microseconds."""

import numpy as np
import pytest
from helpers import Trace, loaded, tensor

from chakra_tools import Cluster
from chakra_tools.hardware.cluster import network_of
from chakra_tools.hardware.collective_time import Placement, collective_time
from chakra_tools.job.comm import CommOp
from chakra_tools.predict.traced_network import CommClass, TracedCollectives

NETWORK = network_of(None, Cluster(2, 100, 10))
GB = 10**9


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """Rank 0 of four reduces 1 GB three times with all ranks, and once with rank 1, which is in its node."""
    trace = Trace(tmp_path_factory.mktemp("rank"), world=4, groups={"0": range(4), "1": (0, 1)})
    for number, (group, size) in enumerate([("0", 4)] * 3 + [("1", 2)], 1):
        trace.collective(
            "allreduce", 20 * number, 1000 * number, 100, tensor(GB // 4), seq=number, group=group, size=size
        )
    return loaded(trace)._job


def test_what_a_collective_takes_beyond_the_quickest_like_it_is_waiting(job):
    assert TracedCollectives(job, np.array([300, 200, 700, 900])).waiting.tolist() == [100, 0, 500, 0]


@pytest.mark.parametrize(
    ("comm", "rank", "kind", "members"),
    [
        (CommOp("send", 8, "0", peer=0), 2, "send", (2, 0)),
        (CommOp("send", 8, "0"), 1, "send", (1, 2)),
        (CommOp("recv", 8, "0"), 3, "recv", (3, 0)),
        (CommOp("unknown", 8, "1"), 0, "all_reduce", (0, 1)),
        (CommOp("broadcast", 8, "other"), 0, "broadcast", (0, 1, 2, 3)),
    ],
)
def test_an_unknown_peer_is_the_next_rank_and_an_unknown_group_the_world(job, comm, rank, kind, members):
    collectives = TracedCollectives(job, np.ones(4))
    comm_class = collectives._class_of(comm, rank)
    assert (comm_class.kind, collectives.members(comm_class)) == (kind, members)


def time_ns(ranks, size=GB):
    return 1000 * collective_time(NETWORK, "all_reduce", size, Placement.of(range(ranks), 2)).total()


def test_each_links_bandwidth_is_fitted_to_the_mean_time_of_the_collectives_over_it(job):
    times_ns = np.array([0.5 * time_ns(4), time_ns(4), 1.5 * time_ns(4), time_ns(2)])
    collectives = TracedCollectives(job, times_ns)
    assert collectives.fitted_bandwidth(NETWORK._replace(inter=1), "inter", times_ns) == pytest.approx(10, rel=0.005)
    assert collectives.fitted_bandwidth(NETWORK._replace(intra=1), "intra", times_ns) == pytest.approx(100, rel=0.005)


@pytest.mark.parametrize(
    ("kind", "recorded", "size"), [("all_reduce", -1, GB), ("all_reduce", 0, 0), ("barrier", -1, 0)]
)
def test_an_unknown_size_is_the_one_that_would_take_the_time(job, kind, recorded, size):
    collectives = TracedCollectives(job, np.ones(4))
    collectives.classes[1] = CommClass(kind, recorded, "1", ())
    sizes = collectives.sizes(NETWORK, collectives.placements(NETWORK), np.full(4, time_ns(2)))
    assert sizes.tolist() == pytest.approx([GB, GB, GB, size], rel=5e-4)
