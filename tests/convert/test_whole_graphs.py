"""Every node and edge of a few small graphs, and what each comm op and kernel records. Times are microseconds."""

import pytest
from helpers import EPOCH, Trace, comms, graph_of, named, plain, tensor, tensors
from tables import counts

from chakra_tools.columns import objects
from chakra_tools.convert.events import CompiledComm, CompiledOp, CompiledWork
from chakra_tools.convert.graph.converter import convert
from chakra_tools.convert.graph.peak_memory import memory_of
from chakra_tools.job.kinds import SEND
from chakra_tools.records import Kernel, Memory


def listing(graph):
    """Return each node's name, start, length and duration, its parent after `^`, and its sources.

    A source that is no plain one has the first letter of its kind, and a question mark if it is inferred.
    """
    lines = []
    for node in graph.nodes:
        times = (f"{time / 1000:g}" for time in (node.start, node.inclusive, node.duration))
        edges = (f"{edge.source}{edge.kind[0]}{'?' * edge.inferred}" for edge in node.edges)
        words = f"{node.id}:", node.name, *times, *(f"^{one}" for one in node.parents), *map(str, node.after), *edges
        lines.append(" ".join(words))
    return lines


def with_result(trace, result):
    trace.nodes[-1]["outputs"] = {"values": [result[0]], "shapes": [result[1]], "types": [result[2]]}


def rows(text):
    return [line.strip() for line in text.strip().splitlines()]


@pytest.fixture
def trace(tmp_path):
    """Its first record is not its earliest, so the window does not start at the trace's origin."""
    trace = Trace(tmp_path, groups={"0": (0, 1)})
    trace.span("cuda_runtime", "cudaGetDevice", 7, 0, 1)
    return trace


def test_operators_launches_gaps_stalls_and_a_sync_make_one_chain_for_each_lane(trace):
    trace.op("step", 0, 1000).op("aten::mm", 10, 20).launch("a", 12, 20, 100).op("aten::add", 200, 10)
    trace.launch("b", 202, 300, 50).launch("side", 400, 405, 200, stream=8).call("cudaDeviceSynchronize", 500, 110)
    graph = trace.graph()
    assert listing(graph) == rows("""
        1: step 0 1000 10
        2: aten::mm 10 20 2 ^1 1
        3: cudaLaunchKernel 12 2 2 ^2 2
        4: a 20 100 106 ^2 3l
        5: [host gap] 14 186 186 3
        6: aten::add 200 10 2 ^1 5
        7: cudaLaunchKernel 202 2 2 ^6 6
        8: [stall] 204 86 86 4 7l
        9: b 300 50 60 ^6 8
        10: [host gap] 204 196 196 7
        11: cudaLaunchKernel 400 2 2 ^1 10
        12: side 405 200 203 ^1 11l
        13: [host gap] 402 98 98 11
        14: cudaDeviceSynchronize 500 110 5 ^1 13 9h 12h
        15: [host gap] 610 390 390 14
        16: [end] 1000 0 0 15
    """)
    assert (graph.info.origin, graph.info.profiled) == (EPOCH * 1000, 1_000_000)
    assert counts(graph.info.account.notes) == {"stalls": 1, "stall_time": 86}
    ends = convert(trace.link()).times.replayed_end / 1000
    assert ends.tolist() == [10, 12, 14, 120, 200, 202, 204, 290, 350, 400, 402, 605, 500, 610, 1000, 1000]


def test_the_end_follows_whatever_nothing_else_follows(trace):
    graph = (
        trace.op("step", 0, 20).launch("a", 1, 5, 100).launch("b", 3, 105, 10).launch("c", 5, 9, 5, stream=8).graph()
    )
    assert listing(graph)[-1] == "9: [end] 115 0 0 5 7 8"


def test_work_that_starts_before_the_work_ahead_of_it_was_launched_waits_for_that_launch(trace):
    trace.op("step", 0, 40).launch("second", 10, 31, 5).launch("first", 20, 25, 5)
    assert listing(trace.graph())[1:6] == rows("""
        2: cudaLaunchKernel 10 2 2 ^1 1
        3: [host gap] 12 8 8 2
        4: cudaLaunchKernel 20 2 2 ^1 3
        5: first 25 5 8 ^1 4l
        6: second 31 5 6 ^1 5 2l
    """)


def test_a_launch_ends_where_its_work_starts_and_work_well_before_its_launch_is_counted(trace):
    trace.op("step", 0, 400).work("soon", 12, 5, trace.call("cudaLaunchKernel", 10, 8))
    graph = trace.launch("rounded", 100, 98, 5).launch("early", 200, 197, 5).graph()
    assert listing(graph)[1:3] == ["2: cudaLaunchKernel 10 8 2 ^1 1", "3: soon 12 5 5 ^1 2l"]
    assert counts(graph.info.account.notes) == {"work_before_launch": 1}


def test_work_without_a_launch_goes_before_a_call_that_may_wait_for_it_and_before_its_stream_s_next(trace):
    trace.op("step", 0, 400).work("awaited", 120, 30, 5001)
    trace.call("cudaDeviceSynchronize", 100, 52)
    trace.launch("next", 200, 305, 10).op("aten::later", 250, 5).work("ahead", 300, 5, 5002)
    names = [node.name for node in trace.graph().nodes if not node.is_filler]
    assert names == ["step", "awaited", "cudaDeviceSynchronize", "ahead", "cudaLaunchKernel", "next", "aten::later"]


def compiled(trace, *ops):
    """Each kernel is its stream, start and length, and the fields of what the program says of it."""
    call = trace.op("step", 0, 1000).call("cudaLaunchKernel", 1, 2)
    for number, (stream, start, length, fields) in enumerate(ops):
        trace.work(fields.pop("name", f"k{number}"), start, length, call, stream, fields.pop("cat", "kernel"))[
            "args"
        ] |= fields.pop("args", {})
    linked = trace.link(host=False)
    linked.work = CompiledWork(
        **vars(linked.work), compiled=objects(CompiledOp(number, **op[3]) for number, op in enumerate(ops))
    )
    return graph_of(linked)


def test_a_program_s_edges_cross_streams_or_skip_kernels_and_never_lead_back_in_time(trace):
    after = [(7, ()), (7, (0,)), (8, (0,)), (7, (0, 1, 2)), (7, (5,)), (8, (2,))]
    graph = compiled(
        trace, *((stream, 5 + 10 * number, 10, {"after": sources}) for number, (stream, sources) in enumerate(after))
    )
    assert [line for line in listing(graph) if ": k" in line] == rows("""
        3: k0 5 10 12 ^1 2l
        4: k1 15 10 10 ^1 3 2l
        5: k2 25 10 20 ^1 2l 3s
        6: k3 35 10 10 ^1 4 2l 5s 3d
        7: k4 45 10 10 ^1 6 2l
        8: k5 55 10 10 ^1 5 2l 7s?
    """)
    assert counts(graph.info.account.notes) == {"waits_contradicted": 1, "waits_by_timing": 1, "inferred_edges": 1}


def test_a_program_tells_each_kernel_s_cost_and_its_name_tells_the_rest(trace):
    gemm = "ampere_bf16_s16816gemm_bf16"
    fields = [
        {"flops": 50, "bytes": 1, "family": "attention", "dtype": "float16", "name": gemm},
        {"flops": 50, "family": "attention", "name": gemm},
        {"bytes": 70, "dtype": "float16", "name": gemm},
        {"bytes": 70, "cat": "gpu_memcpy", "args": {"bytes": 30}},
    ]
    graph = compiled(trace, *((7, 5 + 10 * number, 10, one) for number, one in enumerate(fields)))
    assert [(node.num_ops, node.tensor_size, *node.kernel[:2]) for node in graph.nodes if node.kernel] == [
        (50, 1, "attention", "float16"),
        (1, 1, "attention", "bfloat16"),
        (1, 70, "matmul", "float16"),
        (1, 30, "copy", ""),
    ]


def test_a_program_s_comm_ops_have_their_group_and_a_batch_s_are_siblings(trace):
    stated = [
        (CompiledComm("broadcast", 8, "0", peer=1),),
        (CompiledComm("send", 16, "0", peer=1), CompiledComm("recv", 32, "0", peer=1)),
        (CompiledComm("all_reduce", 64, "other"),),
        (CompiledComm("unknown"),),
    ]
    graph = compiled(trace, *((7, 5 + 10 * number, 10, {"comms": one}) for number, one in enumerate(stated)))
    assert [
        (node.id, comm.kind, comm.bytes, comm.group, comm.peer, comm.local_peer, comm.batch, comm.is_inferred)
        for node in comms(graph)
        for comm in [node.comm]
    ] == [
        (3, "broadcast", 8, "0", -1, 1, 0, False),
        (4, "send", 16, "0", 1, 1, 4, False),
        (5, "recv", 32, "0", 1, 1, 4, False),
        (6, "all_reduce", 64, "", -1, -1, 0, True),
        (7, "unknown", -1, "", -1, -1, 0, False),
    ]
    assert listing(graph)[4:6] == ["5: [recv] 15 10 0 ^1 3 2l", "6: k2 25 10 10 ^1 4 5 2l"]


def test_a_call_without_a_kernel_is_a_mark_at_its_end_and_a_wait_record_is_its_waiter(trace):
    trace.op("step", 0, 100).record("allreduce", 10, tensor(4), seq=0).record("barrier", 20, tensor(4), seq=1)
    graph = trace.collective("allreduce", 30, 35, 5, seq=2).wait(50, seq=2).wait(60, seq=2).wait(70, seq=0).graph()
    starts = {node.id: node.start // 1000 for node in graph.nodes} | {0: None}
    assert [
        (node.name, node.start // 1000, node.comm.bytes, starts[node.comm.issued_by], starts[node.comm.awaited_by])
        for node in comms(graph)
    ] == [
        ("[all_reduce]", 18, 16, 10, 70),
        ("[barrier]", 28, 0, 20, None),
        ("ncclKernel_SendRecv", 35, 1024, 30, 50),
    ]
    assert listing(graph)[2] == "3: [all_reduce] 18 0 0 ^2 2l"
    assert counts(graph.info.account.notes)["calls_without_device_event"] == 1


@pytest.mark.parametrize(
    ("around", "last", "group"),
    [
        ("_c10d_functional::all_reduce", "5", "5"),
        ("_c10d_functional::all_reduce", 5, "0"),
        ("mine::all_reduce", "5", "0"),
    ],
)
def test_a_functional_collective_names_its_group_last(trace, around, last, group):
    trace.op(around, 0, 30, tensor(4), plain("sum"), plain(last)).op("c10d::allreduce_", 1, 20, tensors(tensor(4)))
    (node,) = comms(trace.launch("ncclKernel", 5, 10, 5).graph())
    assert node.comm.group == group


def test_a_call_s_operator_record_and_annotation_are_one_call_and_a_second_record_is_another(trace):
    trace.op("c10d::allreduce_", 0, 50, tensors(tensor(4))).op("chakra_tools.group:0", 1, 1)
    trace.record("allreduce", 5, tensor(8), dur=15).op("nccl:all_reduce", 6, 10).launch("ncclKernel", 7, 12, 5)
    trace.collective("broadcast", 25, 30, 5, tensor(16), seq=2)
    assert [(node.comm.kind, node.comm.bytes) for node in comms(trace.graph())] == [
        ("all_reduce", 32),
        ("broadcast", 64),
    ]


def test_any_kernel_of_a_coalesced_call_carries_the_calls_before_it(trace):
    trace.record("send", 0, tensor(4), local=1).record("send", 10, tensor(8), local=1, seq=2)
    graph = trace.record("coalesced", 20, seq=3).launch("unheard_of", 22, 30, 5).graph()
    assert [(node.name, node.type, node.comm.bytes, node.comm.batch) for node in comms(graph)] == [
        ("unheard_of", SEND, 16, named(graph, "unheard_of").id),
        ("[send]", SEND, 32, named(graph, "unheard_of").id),
    ]
    first, second = (node.comm.simulated.comm_tag for node in comms(graph))
    assert second - first == 1


@pytest.mark.parametrize(("annotation", "channel"), [(None, 9), ("ucc:send", 9), ("nccl:send 0->1", 0)])
def test_a_transfer_keeps_its_tag_unless_nccl_ignores_it(trace, annotation, channel):
    trace.op("c10d::send", 0, 30, tensors(tensor(4)), plain("group"), plain(1), plain(9))
    (node,) = comms((trace.op(annotation, 1, 10) if annotation else trace).graph())
    assert (node.comm.channel, node.comm.peer, node.comm.local_peer) == (channel, 1, 1)


def test_a_rank_s_place_in_a_group_of_unknown_members_is_that_in_its_first_collective(tmp_path):
    trace = Trace(tmp_path, world=8).collective("broadcast", 0, 5, 1, group="3", local=1, size=4)
    for number, local in enumerate((0, 2), 2):
        trace.collective("allreduce", 10 * number, 10 * number + 5, 1, seq=number, group="3", local=local, size=4)
    graph = trace.graph()
    assert [(group.name, group.size, group.ranks, group.position) for group in graph.info.groups] == [("3", 4, (), 0)]
    assert [node.comm.local_peer for node in comms(graph)] == [1, -1, -1]
    assert "groups_file_needed" in counts(graph.info.account.notes)


def test_only_a_collective_with_a_size_and_a_group_of_several_needs_a_number(trace):
    trace.collective("allreduce", 0, 5, 1).collective("allreduce", 10, 15, 1, group="1", size=1)
    trace.record("allreduce", 20, group="2").launch("ncclKernel", 22, 25, 1, 20)
    graph = trace.graph()
    assert [node.comm.simulated.pg_name for node in comms(graph)] == ["0", None, None]
    assert "groups_file_needed" not in counts(graph.info.account.notes)


def test_a_collective_that_only_its_kernel_records_is_described_from_that(trace):
    named_arguments = {"Collective name": "allreduce", "dtype": "Half", "In msg nelems": 10, "Process Group Name": "0"}
    trace.op("step", 0, 50).work("ncclKernel", 10, 5, trace.call("cudaLaunchKernel", 5))["args"] |= named_arguments
    ((kind, size, is_inferred),) = [
        (node.comm.kind, node.comm.bytes, node.comm.is_inferred) for node in comms(trace.graph())
    ]
    assert (kind, size, is_inferred) == ("all_reduce", 20, False)


def test_a_peer_copy_within_a_collective_s_operator_is_its_share_of_that(tmp_path):
    trace = Trace(tmp_path, world=4, groups={"0": range(4)}).op("symm_mem::fused_all_gather_matmul", 0, 50)
    copies = ("Memcpy PtoP", 300, 5), ("Memcpy PtoP", 0, 15), ("Memcpy DtoD", 300, 25), ("Memcpy PtoP", 300, 60)
    for name, size, at in copies:
        trace.work(name, at + 3, 1, trace.call("cudaMemcpyAsync", at), cat="gpu_memcpy")["args"]["bytes"] = size
    found = [(node.comm.kind, node.comm.bytes, node.comm.is_inferred) for node in comms(trace.graph())]
    assert found == [("all_gather", 300 // 3, True), ("all_gather", -1, True)]


@pytest.mark.parametrize(
    ("kernel", "kind", "size"),
    [("my_all_gather", "all_gather", -1), ("my_barrier", "barrier", 0), ("my_send", "custom", -1)],
)
def test_a_kernel_that_the_user_names_is_of_the_kind_in_its_name(trace, kernel, kind, size):
    trace.op("step", 0, 50).launch(kernel, 1, 5, 5).work(
        "my_copy", 20, 1, trace.call("cudaMemcpyAsync", 10), cat="gpu_memcpy"
    )
    nodes = convert(trace.link(), comm_kernels="^my_").comm_nodes
    assert [(node.comm.kind, node.comm.bytes, node.comm.is_inferred) for node in nodes] == [(kind, size, False)]


def test_a_kernel_takes_its_dtype_from_its_operator_and_a_backend_s_cost_from_the_one_around_it(trace):
    images, filters = (tensor(*shape, dtype="c10::Half", size=2) for shape in ((1, 2, 4, 4), (3, 2, 1, 1)))
    rest = plain([1, 1]), plain([0, 0]), plain([1, 1]), plain(False), plain([0, 0])
    trace.op("aten::convolution", 0, 30, images, filters, ("<None>", [], "None"), *rest, plain(1))
    with_result(trace, tensor(1, 3, 4, 4, dtype="c10::Half", size=2))
    trace.op("aten::cudnn_convolution", 1, 20, filters, images).launch("unheard_of", 2, 5, 5)
    trace.op("mine", 40, 10, images).launch("other", 41, 45, 5).op("aten::relu", 60, 10, images).launch(
        "plain", 61, 65, 5
    )
    graph = trace.graph()
    assert named(graph, "unheard_of").num_ops == 2 * (3 * 4 * 4) * 2
    assert [named(graph, name).kernel for name in ("other", "plain")] == [None, Kernel("", "float16")]
    assert graph.info.account.costed_share == 2 / 3


@pytest.mark.parametrize(("elements", "is_known"), [(10_000_000, True), (10_000_001, False)])
def test_no_kernel_moves_more_than_twenty_thousand_bytes_a_nanosecond_with_a_microsecond_to_spare(
    trace, elements, is_known
):
    graph = trace.op("aten::relu", 0, 10, tensor(elements)).launch("kernel", 1, 5, 1).graph()
    assert named(graph, "kernel").tensor_size == (4 * elements if is_known else 1)


def with_tensors(trace):
    """A weight of 400 bytes is read throughout. Results of 40 and 80 bytes live until their last use."""
    weight, first, second = tensor(100, storage=1), tensor(10, storage=2), tensor(20, storage=3)
    for at, (inputs, result) in enumerate((([weight], first), ([first], second), ([second], None), ([weight], None))):
        trace.op("aten::mul", 10 * at, 8, *inputs).launch("kernel", 10 * at + 1, 10 * at + 5, 1)
        if result:
            with_result(trace, result)
    return trace


def test_the_curve_of_memory_names_the_nodes_at_which_it_changes(trace):
    graph = with_tensors(trace).graph()
    memory, starts = graph.info.memory, {node.id: node.start // 1000 for node in graph.nodes}
    assert (memory.found_by, memory.peak, memory.parts) == ("lifetimes", 520, {"weights": 400, "activations": 120})
    assert [(starts[node], size) for node, size in memory.curve] == [(0, 440), (10, 520), (11, 480), (21, 400)]


@pytest.mark.parametrize(
    ("recorded", "parts"),
    [
        (Memory("events", 1000, []), {"weights": 400, "activations": 600}),
        (Memory("events", 400, []), {"weights": 400, "activations": 0}),
        (Memory("events", 399, []), {}),
        (Memory("events", 1000, [], is_partial=True), {}),
        (Memory("events", 1000, [], {"weights": 7}), {"weights": 7}),
    ],
)
def test_a_recorded_peak_stays_and_the_tensors_tell_what_it_is_made_of(trace, recorded, parts):
    linked = with_tensors(trace).link()
    linked.memory = recorded
    assert (memory_of(linked).peak, memory_of(linked).parts) == (recorded.peak, parts)
