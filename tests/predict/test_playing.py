"""Programs that are written, played alone, and joined into a job. Times are nanoseconds."""

import numpy as np
import pytest
from helpers import Trace, gpu_file, keys, loaded, tensor
from programs import Step

from chakra_tools import ChakraError
from chakra_tools.hardware.cluster import Cluster
from chakra_tools.hardware.gpu import read_gpu
from chakra_tools.hardware.operator_time import Workload
from chakra_tools.job import kinds
from chakra_tools.job.comm import CommOp
from chakra_tools.job.info import Info
from chakra_tools.notes import Notes
from chakra_tools.predict.modelled_collectives import ModelledCollectives
from chakra_tools.predict.program import whole_job
from chakra_tools.predict.program.building import build_job
from chakra_tools.predict.program.columns import PlayedRank
from chakra_tools.predict.program.program import Call, Comm, Link, Op, Program
from chakra_tools.predict.program.rank_map import RankMap
from chakra_tools.predict.program.timer import Calibration, TimedKernel, Timer
from chakra_tools.predict.program.whole_job import JobPrediction
from chakra_tools.predict.program.writer import ProgramWriter
from chakra_tools.records import Group, Kernel, Memory, OperatorCall, Site

MEMORY = Memory("dry_run", 5, [(0, 5)])


def host(name, *times, role=kinds.OPERATOR, lane=1, **fields):
    return Op(name, role, True, lane, times, **fields)


def device(name, time_ns, lane=7, **fields):
    return Op(name, kinds.KERNEL, False, lane, (time_ns,), **fields)


def played(*ops, **fields):
    return PlayedRank(Program(0, Info(**fields), [Call([op]) for op in ops], 1, computes_on_host=False))


def spans_of(rank):
    return [(node.name, node.start, node.inclusive, node.exclusive) for node in rank.source.make_graph().nodes]


def test_a_kernel_starts_after_its_launch_its_stream_and_its_lead_and_a_sync_lasts_while_it_waits():
    launch = host("launch", 100)
    first = device("first", 1000, links=(Link(launch, kinds.LAUNCH, lag=5),), lead=30, lane_lag=999)
    second = device("second", 500, lane_lag=7, queue_lag=3, lead=900)
    reduction = device("nccl", 20, lane=20, links=(Link(first, kinds.STREAM_WAIT, inferred=True),) * 2)
    reduction.comm = Comm(CommOp("all_reduce", sequence=4), transfer=2000)
    sync = host("sync", 10, role=kinds.SYNC_CALL, links=(Link(second, kinds.HOST_WAIT, lag=2),))
    rank = played(launch, first, second, reduction, sync, host("after", 1, links=(Link(device("gone", 1), ""),)))
    assert spans_of(rank) == [
        ("launch", 0, 100, 100),
        ("first", 135, 970, 970),
        ("second", 1105 + 7 + 500, 0, 0),
        ("nccl", 1125, 2000, 2000),
        ("sync", 100, 1614 + 10 - 100, 10),
        ("after", 1624, 1, 1),
        ("[end]", 3125, 0, 0),
    ]
    columns = [rank.columns.array(f"edge_{key}").tolist() for key in ("target", "source", "inferred")]
    assert list(zip(*columns, rank.times().lag.tolist(), strict=True)) == [
        *[(1, 0, 0, 5), (2, 1, 0, 7), (3, 1, 1, 0), (4, 0, 0, 0), (4, 2, 0, 2), (5, 4, 0, 0)],
        *[(6, 3, 0, 0), (6, 5, 0, 0)],
    ]
    info, (comm,) = rank.columns.info, rank.columns.comm_ops
    assert (rank.lost_links, info.profiled, info.account.device_events) == (1, 3125, 3)
    assert (comm.sequence, comm.start, comm.end, comm.lane, comm.is_mark) == (-1, 1125, 3125, (0, 20), False)
    assert [node.comm for node in rank.source.make_graph().nodes] == [None] * 3 + [comm] + [None] * 3


def test_a_record_lasts_until_the_last_piece_of_time_within_it_on_its_own_thread():
    outer = host("outer", 10)
    inner = host("inner", 20, 30, 40, parent=outer)
    inner.owners = (inner, outer, None)
    other = host("other", 500, lane=2, parent=outer, links=(Link(outer, kinds.HANDOVER),))
    kernel = device("kernel", 900, parent=inner)
    assert [span[:3] for span in spans_of(played(outer, inner, other, kernel))[:3]] == [
        ("outer", 0, 60),
        ("inner", 10, 20),
        ("other", 10, 500),
    ]


def test_no_computing_node_lacks_costs_and_one_that_starts_the_graph_has_enough_bytes():
    parent = host("operator", 1)
    ops = [
        parent,
        device("first", 1, bytes=10),
        device("next", 1, flops=1 << 70, kernel=Kernel("matmul")),
        device("child", 1, lane=8, parent=parent),
        device("nccl", 1, lane=9, type=kinds.COLLECTIVE),
        device("sized", 1, lane=10, type=kinds.COLLECTIVE, bytes=7),
    ]
    columns = [played(*ops).columns.array(f"cost_{key}").tolist() for key in ("node", "kernel", "flops", "bytes")]
    assert list(zip(*columns, strict=True)) == [(1, -1, 1, 65536), (2, 0, 2**63 - 1, 1), (3, -1, 1, 1), (5, -1, -1, 7)]


def test_sites_and_the_memorys_curve_name_nodes_by_their_ids():
    step = Step("neg x[4]\nrelu x[4]")
    step.program.info.sites = [Site("unused", "", []), Site("mlp", "a.py:1", [99])]
    step.calls[1].head.site = 1
    step.program.memory = Memory("dry_run", 9, [(0, 4), (1, 9)])
    step.kernels[0].links += (Link(device("gone", 1), "", reaches_back=True),)
    rank = PlayedRank(step.program)
    assert (rank.columns.info.sites, rank.columns.info.memory.curve) == ([Site("mlp", "a.py:1", [3])], [(1, 4), (3, 9)])
    assert (rank.lost_links, [node.payload.id for node in rank.source.make_graph().nodes if node.payload]) == (
        1,
        [1, 3],
    )


@pytest.fixture
def timer(tmp_path):
    return Timer(read_gpu(gpu_file(tmp_path, "paper")), Cluster(gpus_per_node=2), None)


def test_a_written_kernel_has_its_costs_its_range_and_waits_only_for_other_streams(timer):
    timer.host_scale = 3
    writer = ProgramWriter(0, timer)
    operator = writer.call("aten::mm", kinds.OPERATOR, 100, None, None)
    writer.launch(0)
    kernels = []
    for stream, (flops, size) in zip((0, 0, 1), ((50, 8), (0, 800), (0, 0)), strict=True):
        timed = TimedKernel(Workload("matmul", "tf32", flops, size), 1000, "modelled", 0.2)
        kernels.append(writer.kernel("gemm", timed, stream, kernels[:1]))
    writer.synchronize([])
    writer.synchronize(kernels[2:])
    _, launch, *_, sync = writer.calls[0].ops
    assert [(op.work, op.on_host) for op in (operator, launch, sync)] == [(300, True), (1, True), (30_000, True)]
    assert [(op.lane, op.flops, op.follows_lane, len(op.links)) for op in kernels] == [
        (7, 50, False, 1),
        (7, 100, True, 1),
        (8, 2, False, 2),
    ]
    assert (kernels[0].kernel, kernels[0].may_grow, kernels[0].parent) == (Kernel("matmul", "float32"), 200, operator)
    assert (len(writer.calls[0].ops), sync.links) == (6, (Link(kernels[2], kinds.HOST_WAIT),))


def test_on_a_cpu_a_collective_is_a_span_and_the_host_waits_for_it(timer):
    timer.on_host = True
    writer = ProgramWriter(0, timer)
    writer.call("c10d::allreduce_", kinds.OPERATOR, 100, None, None)
    span = writer.comm_op(CommOp("all_reduce", group="1"), 0, [])
    writer.synchronize([span])
    writer.wait_on_cpu([span], None)
    program = writer.finish([Group("0", 2), Group("1", 2)], [], MEMORY, [])
    assert (span.name, span.role, span.device, span.work) == ("gloo:all_reduce", kinds.SPAN, kinds.CPU_DEVICE, 0)
    waits = [(op.role, op.on_host, op.work, op.links) for op in (call.ops[-1] for call in program.calls)]
    assert waits == [(kinds.WAIT, True, 1, (Link(span, kinds.COMM_WAIT),))] * 2
    assert (program.info.groups, program.info.origin, program.info.profiling.removed) == ([Group("1", 2)], 0, True)


def rank_with(rank, timer, groups, *comm_ops):
    writer = ProgramWriter(rank, timer)
    step = writer.call("ProfilerStep#1", kinds.ANNOTATION, 0, None, None)
    for record in comm_ops:
        writer.call("c10d::call", kinds.OPERATOR, 0, step, None)
        writer.comm_op(record, 0, [])
    return writer.finish(groups, [], MEMORY, [])


PAIR = [Group("0", 2, (0, 1)), Group("1", 2, (0, 1))]
FIRST, SECOND = (CommOp("all_reduce", 0, name) for name in "01")


@pytest.mark.parametrize(
    ("calls", "cause"),
    [
        (([FIRST, SECOND], [SECOND, FIRST]), "in a circle, rank 0 among"),
        (
            ([FIRST], [FIRST, CommOp("send", 1000, "0", peer=0, local_peer=0)]),
            "Rank 1's send of 1,000 bytes in group 0",
        ),
        (([FIRST], [CommOp("broadcast", -1, "0")]), "Rank 0's all_reduce of 0 bytes in"),
        (([CommOp("broadcast", -1, "0")], [FIRST]), "Rank 0's broadcast in"),
    ],
)
def test_ranks_that_would_hang_are_refused(timer, calls, cause):
    with pytest.raises(ChakraError, match=cause):
        build_job([rank_with(rank, timer, PAIR, *own) for rank, own in enumerate(calls)], Notes())


def test_a_rank_needs_a_group_of_the_same_size_in_the_same_place_as_its_representative():
    ranks = RankMap([0, 0, 0, 0, 0, 0], [Group("a", 2, (0, 1)), Group("b", 2, (2, 3)), Group("c", 1, (4,))])
    assert ranks.group_on(3, "a").name == "b"
    for rank in (4, 5):
        with pytest.raises(ChakraError, match=f"Rank {rank} has no group like group a of rank 0"):
            ranks.group_on(rank, "a")


@pytest.mark.parametrize(
    ("limit", "asked", "ranks"), [(19, None, [0, 2]), (20, None, [0, 1, 2, 3]), (99, False, [0, 2])]
)
def test_all_ranks_get_graphs_with_their_own_peers_unless_those_are_too_many(timer, monkeypatch, limit, asked, ranks):
    monkeypatch.setattr(whole_job, "MOST_NODES", limit - 4)  # each rank has four nodes
    groups = [Group("0", 2, (0, 2)), Group("1", 2, (1, 3))]
    calls = {0: CommOp("send", 8, "0", peer=2, local_peer=1), 2: CommOp("recv", 8, "0", peer=0, local_peer=0)}
    programs = [rank_with(rank, timer, groups, record) for rank, record in calls.items()]
    notes = Notes()
    graphs = JobPrediction(programs, RankMap([0, 0, 2, 2], groups), timer, notes).graphs([], asked, notes)
    expected = [("0", 2, 1), ("1", 3, 1), ("0", 0, 0), ("1", 1, 0)]
    assert [(comm.group, comm.peer, comm.local_peer) for comm in graphs.comm_ops.records] == [
        expected[r] for r in ranks
    ]
    assert [(info.rank, info.account.folded) for info in graphs.infos] == [(rank, len(ranks) < 4) for rank in ranks]
    assert [note.text[:41] for note in notes if note.key == "folded"] == [
        "the graphs of 2 ranks that are like those"
    ] * (limit == 19)


@pytest.mark.parametrize("gpus_per_node", [2, 1])
def test_the_range_of_a_dry_run_has_each_model_off_by_its_own_error(tmp_path, monkeypatch, gpus_per_node):
    """The host works for 1 ms, then a kernel for 2, and then an all-reduce for 4. The host waits for both."""
    timer = Timer(read_gpu(gpu_file(tmp_path, "paper")), Cluster(gpus_per_node, None, None), None)
    monkeypatch.setattr(ModelledCollectives, "total", lambda self: np.full(len(self.empty), 4e6))
    programs = []
    for rank in (0, 1):
        writer = ProgramWriter(rank, timer)
        step = writer.call("ProfilerStep#1", kinds.ANNOTATION, 0, None, None)
        writer.call("aten::mm", kinds.OPERATOR, 10**6, step, None)
        writer.launch(0)
        kernel = writer.kernel("gemm", TimedKernel(Workload("matmul", "tf32", 5, 8), 2e6, "modelled", 0.25), 0, [])
        writer.call("c10d::allreduce_", kinds.OPERATOR, 0, step, None)
        writer.synchronize([writer.comm_op(CommOp("all_reduce", 8, "0"), 1, [kernel])])
        programs.append(writer.finish(PAIR, [], MEMORY, []))
    estimate = JobPrediction(programs, RankMap([0, 1], PAIR), timer, Notes()).estimate
    network = 1.15 if gpus_per_node == 2 else 1.35
    expected = {
        "host_model": (-500, 1000),
        "kernel_model": (2000 / 1.25 - 2000, 2000 * 0.25),
        "network_model": (4000 / network - 4000, 4000 * network - 4000),
        "interference": (0, 7000 * (0.05 + 0.01)),
    } | ({"bandwidth": (-2000, 3 * 4000)} if gpus_per_node == 1 else {})
    found = {
        one.cause: (one.low_us - estimate.step_us, one.high_us - estimate.step_us) for one in estimate.uncertainties
    }
    assert estimate.step_us == pytest.approx(7000, abs=20)
    assert found == {cause: pytest.approx(ends, abs=20) for cause, ends in expected.items()}


def calibration_of(trace):
    return Calibration("job", loaded(trace.op("ProfilerStep#1", 0, 1000))._baseline, None, Notes())


def test_a_traced_cpu_scales_the_nearest_operator_and_gives_the_time_between_operators(tmp_path):
    trace = Trace(tmp_path, world=1)
    for at, size, length in ((1, 100, 102), (200, 10_000, 402)):
        trace.op("aten::relu", at, length, tensor(size))
    trace.op("aten::relu", 210, 2, tensor(0))
    calibration = calibration_of(trace)

    def time_us(size):
        return calibration.operator_time(OperatorCall("aten::relu", f"[[{size}]]", "['Tensor(float)']"))

    small, large = time_us(100).us, time_us(10_000).us
    assert (small, large) == pytest.approx((102, 402), abs=8)  # less the profiler's cost
    assert [time_us(900), time_us(2000)] == [(2 + (small - 2) * 9, False), (pytest.approx(2 + (large - 2) / 5), False)]
    assert calibration.operator_time(OperatorCall("aten::relu", "[[0, 0]]", "['Tensor(float)']")) is None
    assert calibration.host_ns_per_operator({"aten::relu"}) == pytest.approx((1000 - 504) / 2 * 1000, rel=0.03)
    assert (calibration.host_ns_per_operator(set()), calibration.collective_slowdown("send", 1, True)) == (None, 1)
    for usual_ns, kind in ((200_000, "inferred"), (10_000, "warning")):
        timer, notes = Timer(None, Cluster(), calibration), Notes()
        timer.scale_host({"aten::relu"}, usual_ns, notes)
        assert (timer.host_scale, keys(notes)) == (pytest.approx(248_000 / usual_ns, rel=0.03), {"host_from_trace"})
        assert [(note.kind, note.text[:24]) for note in notes] == [(kind, "the traced host takes 24")]


def test_a_trace_without_shapes_times_nothing(trace):
    with pytest.raises(ChakraError, match="no operators with shapes"):
        calibration_of(trace.op("aten::relu", 0, 10))


@pytest.mark.parametrize(("on_host", "of_other_kind"), [(False, 1), (True, 3)])
def test_a_collective_is_as_much_slower_as_the_traced_one_of_the_nearest_size(on_host, of_other_kind):
    calibration = Calibration.__new__(Calibration)
    calibration.on_host = on_host
    calibration._slowdowns = {("all_reduce", False): {100: 3, 10_000: 5}, ("send", False): {100: 7}}
    assert [calibration.collective_slowdown("all_reduce", size, False) for size in (0, 900, 1100)] == [3, 3, 5]
    assert [calibration.collective_slowdown(kind, 100, False) for kind in ("send", "recv")] == [7, of_other_kind]


@pytest.mark.parametrize(
    ("workload", "error"),
    [
        (Workload("matmul", "bfloat16", 10**12, 8), 0.07),
        (Workload("elementwise", "float32", 0, 10**10), 0.07),
        (Workload("matmul", "float32", 10**12, 8), 0.2),
        (Workload("convolution", "bfloat16", 10**12, 8), 0.2),
        (Workload("matmul", "bfloat16", 10, 8), 0.2),
    ],
)
def test_only_large_kernels_like_the_measured_ones_have_the_tables_smaller_error(timer, workload, error):
    assert timer.modelled(workload, []).error == error


@pytest.mark.parametrize(("gpus_per_node", "nodes"), [(8, 1), (7, 2), (4, 1), (3, 2), (2, 2)])
def test_a_transfer_crosses_nodes_if_that_of_any_rank_that_it_stands_for_does(tmp_path, gpus_per_node, nodes):
    """Ranks 0, 1, 4 and 5 each send to the rank two further on."""
    timer = Timer(read_gpu(gpu_file(tmp_path, "paper")), Cluster(gpus_per_node, None, None), None)
    groups = [Group(str(number), 2, (rank, rank + 2)) for number, rank in enumerate((0, 1, 4, 5))]
    calls = {0: CommOp("send", 8, "0", peer=2, local_peer=1), 2: CommOp("recv", 8, "0", peer=0, local_peer=0)}
    programs = [rank_with(rank, timer, groups, record) for rank, record in calls.items()]
    notes = Notes()
    JobPrediction(programs, RankMap([0, 0, 2, 2] * 2, groups), timer, notes)
    assert ("inter_node_bandwidth" in {note.key for note in notes}) == (nodes > 1)
