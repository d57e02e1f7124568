"""Small parts of the hardware models and of predictions, each against a value worked out on paper."""

import re
from types import SimpleNamespace

import numpy as np
import pytest
from helpers import A100, H100, Trace, gpu_file, loaded, named, read_job, tensor, windows

from chakra_tools import WhatIf
from chakra_tools.hardware.allocator import AllocatorSettings, CachingAllocator
from chakra_tools.hardware.collective_time import Network, Placement, collective_time
from chakra_tools.hardware.profiler import Sample, overhead_from
from chakra_tools.job.replay.periods import _counterparts, _is_steady
from chakra_tools.job.replay.run import _low_medians
from chakra_tools.job.replay.timing import _usual_times, measured_timing
from chakra_tools.predict.step_range import StepEstimate
from chakra_tools.predict.traced_network import TracedCollectives

GB = 10**9


def test_a_leafs_own_time_is_half_of_an_events_cost():
    assert overhead_from([Sample("aten::view", 500, 2)] * 5).event == 1400  # with the factor of 1.4 for cold caches


def test_a_transfer_whose_end_was_not_seen_takes_as_long_as_those_that_were():
    sizes = np.full(3, 1000.0)
    times = np.array([300, 100, 9000])
    assert _usual_times(sizes, times, np.array([True, False, False])).tolist() == [300, 100, 300]
    assert _usual_times(sizes, times, np.zeros(3, dtype=bool)).tolist() == [100, 100, 100]


def test_each_rank_has_the_lower_median_of_its_own_lags():
    """Rank 0 has 10, 20 and 30. Rank 1 has 1, 3, 5 and 7. Rank 2 has none."""
    ranks, medians = _low_medians(np.array([1, 0, 1, 0, 3, 0, 1, 1]), np.array([7, 30, 1, 10, 9, 20, 5, 3]))
    assert ranks.tolist() == [0, 1, 3]
    assert medians.tolist() == [20, 3, 9]


def within_node_us(ranks, size, per_peer=None, nodes=1):
    network = Network("a100", 8, 300, 50, per_peer=per_peer)
    return collective_time(network, "all_reduce", size, Placement(ranks * nodes, nodes, ranks)).within


def test_two_ranks_send_a_third_less_than_four():
    """In a ring each rank sends 2 (n - 1) / n of the bytes, and an A100's two also use their links less well."""
    assert within_node_us(2, GB) < within_node_us(3, GB) < within_node_us(4, GB)
    assert within_node_us(2, GB) == pytest.approx(GB / 300e3 / 0.65, rel=0.2)


def test_a_pair_with_its_own_link_has_only_that_link():
    assert within_node_us(2, GB, per_peer=1 / 7) == pytest.approx(within_node_us(2, 7 * GB))
    assert within_node_us(8, GB, per_peer=1 / 7) == pytest.approx(within_node_us(8, GB))


def test_with_one_rank_in_each_node_nothing_moves_within_a_node():
    assert within_node_us(1, GB, nodes=2) == within_node_us(2, 0)


def test_a_ring_of_more_than_eight_in_a_node_carries_a_little_more_over_more_hops():
    def time_us(ranks, size):
        return collective_time(Network("b200", 72, 900, 50), "all_reduce", size, Placement(ranks, 1, ranks)).total()

    assert time_us(64, 7 * GB) == pytest.approx(time_us(8, 7 * GB * (63 / 64) / (7 / 8)) + 2 * 56 * 0.6)


def test_only_a_nodes_own_part_of_an_all_to_all_stays_within_it():
    def within_us(size, placement):
        return collective_time(Network("a100", 8, 300, 50), "all_to_all", size, placement).within

    assert within_us(4 * GB, Placement(32, 4, 8)) == within_us(GB, Placement(8, 1, 8))


class TestCachingAllocator:
    MIB = 1 << 20

    def reserved_mib(self, *requests, capacity=1 << 40, settings=""):
        """A request is a size in MiB with its stream, or the position of an earlier one to free."""
        allocator = CachingAllocator(capacity * self.MIB)
        allocator.settings = AllocatorSettings().updated(settings)
        blocks = {}
        for position, request in enumerate(requests):
            if isinstance(request, int):
                allocator.free(blocks[request])
            else:
                blocks[position] = allocator.allocate(int(request[0] * self.MIB), request[1])
        return allocator.peak_reserved / self.MIB

    def test_segments_are_rounded_and_shared(self):
        assert self.reserved_mib((0.5, 0), (0.5, 0), (1, 0)) == 2
        assert self.reserved_mib((4, 0), (8, 0), (8, 0)) == 20
        assert self.reserved_mib((33, 0)) == 34

    def test_a_freed_block_serves_only_its_stream(self):
        assert self.reserved_mib((100, 0), 0, (100, 0)) == 100
        assert self.reserved_mib((100, 0), 0, (100, 1)) == 200

    def test_neighbours_merge_but_segments_do_not(self):
        assert self.reserved_mib((100, 0), 0, (30, 0), (30, 0), (40, 0), 2, 4, 3, (100, 0)) == 100
        assert self.reserved_mib((50, 0), (50, 0), 0, 1, (100, 0)) == 200

    def test_a_full_gpu_gives_back_only_unused_segments(self):
        assert self.reserved_mib((50, 0), (50, 0), 0, 1, (100, 0), capacity=120) == 100
        assert self.reserved_mib((100, 0), 0, (20, 0), (90, 0), capacity=120) == 190

    def test_an_expandable_segment_grows_by_pages_and_gives_free_ones_back(self):
        settings = "expandable_segments:True"
        assert self.reserved_mib((33, 0), (0.5, 0), settings=settings) == 40 + 2
        assert self.reserved_mib((50, 0), (50, 0), 0, 1, (110, 0), settings=settings) == 120
        # The 10 in use lie at 90 to 100, and the 100 that follow them need five more pages.
        requests = (90, 0), (10, 0), 0, (100, 0)
        assert self.reserved_mib(*requests, settings=settings) == 200
        assert self.reserved_mib(*requests, settings=settings, capacity=190) == 20 + 100
        assert self.reserved_mib(*requests, (85, 0), settings=settings, capacity=190) == 200


def test_a_step_of_no_time_has_no_range():
    assert StepEstimate(0, []).range_for_graphs() == (1, 1)


def two_kernels(folder, devices=()):
    traces = [Trace(folder / "t", rank, devices=devices) for rank in (0, 1)]
    for trace in traces:
        trace.op("aten::add", 0, 10, tensor(GB)).launch("elementwise_kernel", 2, 10, 10_000)
    return loaded(*traces)


def test_only_the_chosen_ranks_move_to_another_gpu(tmp_path):
    gpus = {"traced_gpu": gpu_file(tmp_path, "old"), "gpu": gpu_file(tmp_path, "new", bandwidth=2000)}
    result = two_kernels(tmp_path).replay(WhatIf(ranks=[1], **gpus))
    assert [rank.simulated_us for rank in result.ranks] == pytest.approx([10_010, 5010], abs=1)


def test_ranks_of_different_gpus_each_move_from_their_own(tmp_path):
    """Rank 1 already has the H100. Rank 0's additions gain as much as in a job of A100s alone."""

    def moved_us(folder, *gpus):
        traces = [Trace(folder, rank, devices=[gpu]) for rank, gpu in enumerate(gpus)]
        for trace in traces:
            for number in range(3):
                trace.op("aten::add", 20 * number, 10, tensor(GB))
                trace.launch(f"elementwise_kernel_{number}", 20 * number + 2, 10 + 10_000 * number, 10_000)
        return windows(loaded(*traces), gpu="h100-sxm")

    from_a100 = moved_us(tmp_path / "alike", A100, A100)[0]
    assert from_a100 == pytest.approx(30_000 * 2039 / 3350, rel=0.1)  # the data sheets' GB/s
    assert moved_us(tmp_path / "mixed", A100, H100) == pytest.approx([from_a100, 30_010], abs=1)


@pytest.mark.parametrize(("curves", "error"), [({}, 0.22), ({"curves": None}, 0.22 * 1.5)])
def test_a_gpu_that_nobody_measured_widens_the_range_by_half(tmp_path, curves, error):
    gpus = {"traced_gpu": gpu_file(tmp_path, "old"), "gpu": gpu_file(tmp_path, "new", **curves)}
    result = two_kernels(tmp_path).replay(WhatIf(**gpus))
    assert result.step_range_us[1] / result.step_us == pytest.approx(1 + error, abs=0.001)


def test_a_faster_network_is_faster_in_the_starter_files(tmp_path):
    traces = [Trace(tmp_path / "t", rank, groups={"0": (0, 1)}, devices=[A100]) for rank in (0, 1)]
    job = loaded(*(trace.launch("gemm", 0, 5, 5).collective("allreduce", 3, 10, 100) for trace in traces))
    job.replay(WhatIf(network_speed=2)).save(tmp_path / "fast")
    assert "bandwidth: [ 600" in (tmp_path / "fast.network.yml").read_text()


def test_an_operators_speed_reaches_kernels_that_only_their_launch_ties_to_it(tmp_path):
    """An annotation covers all threads, while a kernel's parent is on its launch's thread."""
    trace = (
        Trace(tmp_path, world=1).op("region", 0, 100).op("aten::mm", 200, 10, tid=2).launch("gemm", 10, 20, 1000, tid=2)
    )
    assert loaded(trace).replay(WhatIf(op_speeds={"region": 2})).step_us == pytest.approx(500, abs=2)


def test_written_graphs_end_after_work_that_nothing_waits_for_any_more(tmp_path):
    trace = Trace(tmp_path / "t", world=1).op("aten::item", 0, 1010).launch("gemm", 1, 5, 1000)
    trace.call("cudaStreamSynchronize", 4, 1002)
    loaded(trace).replay(WhatIf(no_host_syncs="")).save(tmp_path / "free")
    graph = read_job(tmp_path / "free")[0]
    by_id = {node.id: node.name for node in graph.nodes}
    assert sorted(by_id[source] for source in graph.nodes[-1].after) == ["cudaStreamSynchronize", "gemm"]


def test_only_calls_of_a_known_size_with_untraced_peers_count_as_waiting(tmp_path):
    """Of two all-reduces of one size, the slower waited for 200. Those of unknown sizes may just differ."""
    trace = Trace(tmp_path, groups={"0": (0, 1)}, devices=[A100]).op("aten::empty", 0, 2000)
    for number, (size, took) in enumerate(((tensor(1000), 100), (tensor(1000), 300), (None, 100), (None, 400))):
        trace.record("allreduce", 10 + 20 * number, size, seq=number + 1)
        trace.launch("ncclKernel", 12 + 20 * number, 200 + 400 * number, took, stream=20)
    job = loaded(trace)._job
    assert (TracedCollectives(job, measured_timing(job).transfer).waiting / 1000).tolist() == [0, 200, 0, 0]


def late_second_rank(folder):
    """Rank 1 starts 40 later. On each, an operator from 0 to 20 launches a kernel from 10 to 110."""
    traces = [Trace(folder / "t", rank, late=40 * rank) for rank in (0, 1)]
    return loaded(*(trace.op("aten::mm", 0, 20).launch("gemm", 2, 10, 100) for trace in traces))


def test_a_ranks_late_start_is_counted_once(tmp_path):
    result = late_second_rank(tmp_path).replay(WhatIf(gpu_speed=2))
    assert [(rank.start_us, rank.profiled_us) for rank in result.ranks] == [(0, 110), (40, 110)]
    assert [rank.steps[0].profiled_us for rank in result.ranks] == [110, 110]
    events = result.nodes().query("rank == 1 and role in ('operator', 'kernel')")
    assert events[["start_us", "end_us"]].to_numpy().tolist() == [[40, 60], [50, 100]]


def test_a_written_prediction_keeps_the_lag_before_a_kernel_out_of_the_kernel(tmp_path):
    late_second_rank(tmp_path).replay(WhatIf(gpu_speed=2)).save(tmp_path / "faster")
    kernel = named(read_job(tmp_path / "faster")[0], "gemm")
    assert (kernel.start, kernel.inclusive) == (10_000, 50_000) and kernel.duration > kernel.inclusive


@pytest.mark.parametrize(
    ("ends", "is_steady"),
    [
        ([[0, 0]], False),
        ([[0, 5], [10, 15]], True),  # both lanes advanced alike
        ([[0, 5], [10, 12]], False),
        ([[0, 5], [10, 12], [20, 19]], True),  # each advanced as in the turn before
        ([[0, 5], [10, 12], [20, 22], [30, 31]], False),
    ],
)
def test_a_step_is_steady_once_its_lanes_keep_their_pace(ends, is_steady):
    assert _is_steady(list(np.array(ends)), SimpleNamespace(reach=1)) == is_steady


def test_a_kernels_counterpart_in_another_step_has_the_same_place_on_its_stream(tmp_path):
    trace = Trace(tmp_path, world=1)
    for step in range(4):
        at = 1000 * step
        trace.op(f"ProfilerStep#{step}", at, 1000).launch("short", at + 1, at + 5, 100).launch(
            "long", at + 3, at + 105, 300
        )
    job = loaded(trace)._job
    shorts = job.nodes.named(re.compile("short"))
    longs = job.nodes.named(re.compile("long"))
    assert _counterparts(job, np.array([shorts[1], longs[0]]), 2).tolist() == [shorts[2], longs[2]]
