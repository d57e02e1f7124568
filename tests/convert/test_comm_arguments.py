"""What a communication call was asked to do, from each of the records that can tell, and the group that it used."""

import pytest
from helpers import Trace, comms, plain, tensor, tensors

from chakra_tools.convert.graph.comm_arguments import Arguments, Splits, bytes_for_each, read_arguments, read_awaited
from chakra_tools.convert.graph.comm_calls import find_calls
from chakra_tools.convert.graph.groups import GroupRegistry, number_groups
from chakra_tools.convert.read.distributed import DistributedInfo
from chakra_tools.hardware.families import CommKernel
from chakra_tools.notes import Notes
from chakra_tools.records import Group

OBJECT = "<Object>", [], "Object"


def asked(trace, host=True, kernel=False):
    linked = trace.link(host)
    (call,) = find_calls(linked).data
    return read_arguments(call, linked.work.comm[0] if kernel else None)


def of_floats(elements, row=1, **fields):
    return Arguments(elements, 4, 4 * elements, row_elements=row, **fields)


def arguments(*values):
    return [value if isinstance(value, tuple) else plain(value) for value in values]


ONE = tensors(tensor(6, 5))
OPERATORS = {
    "allreduce_": ([ONE, OBJECT, OBJECT, True, -1], of_floats(30, 5, blocking=False)),
    "allreduce_coalesced_": ([tensors(tensor(6), tensor(2, 2)), True, OBJECT, -1], of_floats(10, 0)),
    "broadcast_": ([ONE, OBJECT, 1, 7, False, -1], of_floats(30, 5, local_rank=1, blocking=True)),
    "reduce_": ([ONE, OBJECT, OBJECT, 2, 7, -1], of_floats(30, 5, local_rank=2)),
    "gather_": ([tensors(tensor(99)), ONE, OBJECT, 0, -1], of_floats(30, 5, local_rank=0)),
    "send": ([ONE, OBJECT, 3, 9], of_floats(30, 5, local_rank=3, channel=9)),
    "recv_": ([ONE, OBJECT, 0, -4], of_floats(30, 5, local_rank=0)),
    "recv_any_source_": ([ONE, OBJECT, 9], of_floats(30, 5, channel=9)),
    "_allgather_base_": ([tensor(90), tensor(30)], of_floats(30, group_size=3)),
    "_reduce_scatter_base_": ([tensor(1), tensor(4)], of_floats(4, group_size=4)),
    "allgather_": ([tensor(100), tensor(30), OBJECT], of_floats(30)),
    "reduce_scatter_": ([tensor(0), tensor(0), OBJECT], of_floats(0)),
    "barrier": ([tensor(1), OBJECT], Arguments()),
    "alltoall_base_": (
        [tensor(9, 5), tensor(6, 5), OBJECT, [4, 5], [2, 4]],
        of_floats(30, 5, in_splits=Splits((2, 4)), out_splits=Splits((4, 5)), group_size=2),
    ),
    "alltoall_": (
        [tensors(tensor(7), tensor(8)), tensors(tensor(2, 5), tensor(20))],
        of_floats(30, in_splits=Splits((10, 20)), out_splits=Splits((7, 8)), group_size=2),
    ),
}


@pytest.mark.parametrize("name", OPERATORS)
def test_an_operators_arguments_are_read_by_their_places_in_its_schema(trace, name):
    values, expected = OPERATORS[name]
    assert asked(trace.op(f"c10d::{name}", 0, 10, *arguments(*values))) == expected


GROUP = {"sequence": 5, "is_transfer": False, "group_name": "3", "group_description": "dp"}
HEAD = [5, False], ["3", "dp"]
RECORDS = {
    "with its ranks": (
        [ONE, *HEAD, 1, "all_to_all", [2, 4], [1, 0], 2, 4, 3],
        of_floats(
            30,
            5,
            **GROUP,
            local_rank=1,
            group_size=3,
            group_ranks=(2, 6, 10),
            in_splits=Splits((2, 4)),
            out_splits=Splits((1, 0)),
        ),
    ),
    "of one rank": (
        [ONE, *HEAD, 0, "allreduce", [], [], 7, 0, 1],
        of_floats(30, 5, **GROUP, local_rank=0, group_size=1, group_ranks=(7,)),
    ),
    "without a stride": (
        [ONE, *HEAD, 0, "allreduce", [], [], 7, -1, 2],
        of_floats(30, 5, **GROUP, local_rank=0, group_size=2),
    ),
    "with only a size": (
        [ONE, 5, -2, 1, "allreduce", [], [], 4],
        of_floats(30, 5, sequence=5, pointer=2**63 - 2, local_rank=1, group_size=4),
    ),
    "without a tensor": ([0, 77, 1, "barrier", [], []], Arguments(sequence=0, pointer=77, local_rank=1)),
    "cut short": ([ONE, 5, 77, 1, "allreduce", []], Arguments()),
    "with too little before its name": ([77, 1, "allreduce", [], [], 4], Arguments()),
}


@pytest.mark.parametrize("case", RECORDS)
def test_a_records_arguments_are_read_by_their_distance_from_its_name(trace, case):
    values, expected = RECORDS[case]
    assert asked(trace.op("record_param_comms", 0, 10, *arguments(*values))) == expected


@pytest.mark.parametrize("with_tensor", [False, True])
def test_kineto_alone_leaves_a_records_name_out_and_its_rank_marks_the_place(trace, with_tensor):
    types = ["float"] * with_tensor + ["Scalar", "Scalar", "Scalar", "", "ScalarList", "ScalarList", "Scalar"]
    values = [""] * with_tensor + ["5", "77", "1", "", "[]", "[]", "4"]
    named = {"Input type": types, "Input Dims": [[30]] * with_tensor + [[]] * 7, "Concrete Inputs": values}
    found = asked(trace.op("record_param_comms", 0, 10, named=named).launch("nccl", 2, 10, 5), host=False)
    assert (found.bytes, found.sequence, found.pointer, found.local_rank, found.group_size) == (
        120 if with_tensor else -1,
        5,
        77,
        1,
        4,
    )


NAMED = {
    "Collective name": "send",
    "dtype": "Half",
    "In msg nelems": 30,
    "Out msg nelems": 0,
    "Seq": 0,
    "Rank": 0,
    "Process Group ID": -1,
    "Process Group Name": "3",
    "Process Group Description": "pp",
    "Group size": 2,
    "Process Group Ranks": "[4, 6]",
    "Src Rank": 4,
    "Dst Rank": 6,
    "In split size": "[1, 2, ..., 3]",
    "Out split size": "[7, 8]",
}


@pytest.mark.parametrize("on_kernel", [False, True])
def test_named_arguments_tell_all_on_a_record_or_on_its_kernel(trace, on_kernel):
    trace.op("nccl:send" if on_kernel else "record_param_comms", 0, 10, named={} if on_kernel else NAMED)
    trace.launch("nccl", 2, 10, 5).events[-1]["args"] |= NAMED if on_kernel else {}
    assert asked(trace, host=False, kernel=on_kernel) == Arguments(
        elements=30,
        item_size=2,
        sequence=0,
        group_name="3",
        group_description="pp",
        pointer=2**63 - 1,
        group_size=2,
        group_ranks=(4, 6),
        local_rank=0,
        peer=6,
        in_splits=Splits((1, 2), (3,), shortened=True),
        out_splits=Splits((7, 8)),
        out_elements=0,
    )


def test_a_shortened_list_of_ranks_gives_way_to_the_stride_and_a_receive_has_its_source(trace):
    changes = {"Collective name": "recv", "Group size": 3, "Global rank start": 1, "Global rank stride": 2}
    found = asked(trace.op("record_param_comms", 0, 10, named=NAMED | changes), host=False)
    assert (found.group_ranks, found.peer) == ((1, 3, 5), 4)


def test_what_the_record_itself_says_goes_before_its_named_arguments(trace):
    values = arguments(ONE, [0, True], ["8", "dp"], 0, "send", [5, 1], [9], 2, 4, 3)
    found = asked(trace.op("record_param_comms", 0, 10, *values, named=NAMED | {"Seq": 9, "Rank": 1}))
    assert (found.bytes, found.sequence, found.is_transfer, found.local_rank) == (120, 0, True, 0)
    assert (found.group_name, found.group_description, found.group_ranks) == ("8", "dp", (2, 6, 10))
    assert (found.in_splits, found.out_splits) == (Splits((5, 1)), Splits((9,)))


def test_an_all_gather_that_records_the_gathered_list_as_its_input_sends_the_shard(trace):
    named = {"Collective name": "all_gather", "Out msg nelems": 10}
    found = asked(trace.op("record_param_comms", 0, 10, *arguments(ONE, *HEAD, 0, "all_gather", [], []), named=named))
    assert (found.elements, found.bytes, found.out_elements) == (10, 40, 30)


def test_the_operator_and_the_annotation_fill_in_what_a_record_lacks(trace):
    trace.op("c10d::send", 0, 20, *arguments(ONE, OBJECT, -1, 9)).op("nccl:send 0->13", 2, 5, tensor(999))
    found = asked(trace.op("record_param_comms", 1, 10, *arguments(*HEAD, -1, "send", [], [])))
    assert (found.bytes, found.local_rank, found.channel, found.sequence) == (120, 13, 9, 5)


def test_a_wait_is_told_by_its_named_arguments_where_its_own_say_too_little(trace):
    trace.op(
        "record_param_comms", 0, 10, *arguments(0, 77, 0, "wait", [], []), named=NAMED | {"Collective name": "wait"}
    )
    found = read_awaited(find_calls(trace.link()).waits[0])
    assert (found.sequence, found.group_name) == (0, "3")


@pytest.mark.parametrize(
    ("fields", "size"),
    [
        ((0, 0), 0),
        ((1, 0), -1),
        ((1, 2), 2),
        ((-1, 2), -1),
        ((5, 2, 0), 0),
        ((1 << 59, 2), -1),
        ((1 << 58, 2), 1 << 59),
    ],
)
def test_a_size_needs_the_elements_and_their_type_unless_it_is_empty(fields, size):
    assert Arguments(*fields).bytes == size


@pytest.mark.parametrize(
    ("splits", "total", "row", "members", "sizes", "note"),
    [
        ("[1, 3]", 40, 99, 2, (10, 30), None),
        ("[1, 3]", -1, 1, 2, (1, 3), None),
        ("[1, 3]", -1, 0, 2, (), None),
        ("[1, 3]", 0, 5, 2, (), None),
        ("[0, 0]", 0, 0, 2, (0, 0), None),
        ("[1, 2, ..., 3]", 6 + 20, 1, 6, (1, 2, 7, 7, 6, 3), "splits_completed"),
        ("[1, 2, ...]", 12, 4, 3, (4, 8, 0), "splits_completed"),
        ("[2, 2, ..., 5]", 11 * 8, 0, 4, (16, 16, 16, 40), "splits_completed"),
        ("[2, ..., 5]", 11 * 8, 0, 4, (16, 16, 16, 40), "splits_completed"),
        ("[2, 2, ..., 5]", 11 * 8, 1, 4, (2, 2, 79, 5), "splits_completed"),
        ("[2, 2, ..., 5]", 11 * 8 + 1, 0, 4, (), "splits_unknown"),
        ("[2, 3, ..., 4]", 11 * 8, 0, 4, (), "splits_unknown"),
        ("[1, 2, ..., 3]", 60, 10, 3, (), "splits_unknown"),
        ("[1, 2, ..., 3]", 59, 10, 4, (), "splits_unknown"),
    ],
)
def test_each_member_gets_its_rows_and_those_left_out_share_the_rest(splits, total, row, members, sizes, note):
    notes = Notes()
    assert bytes_for_each(Splits.of(splits), total, row, members, notes) == sizes
    assert [one.key for one in notes] == [note] * bool(note)


def test_a_whole_list_of_splits_goes_before_a_shortened_one_and_that_before_none():
    whole, shortened, none = map(Splits.of, ("[1, 2]", "[3, ...]", "[]"))
    assert [shortened.or_else(whole), whole.or_else(shortened), shortened.or_else(none)] == [whole, whole, shortened]


@pytest.mark.parametrize(
    ("sent", "received", "out_elements", "expected"),
    [
        ("[1, 3]", "[2, 5]", 0, ((10, 30), (20, 50))),
        ("[1, 1]", "[1, 1]", 10, ((), ())),
        ("[]", "[2, 5]", 21, ((), (24, 60))),
        ("[1, 3]", "[2, ...]", 20, ((10, 30), (20, 60))),
    ],
)
def test_what_an_all_to_all_receives_has_rows_as_large_as_it_sends(trace, sent, received, out_elements, expected):
    named = {"In split size": sent, "Out split size": received, "Out msg nelems": out_elements}
    (node,) = comms(trace.named_call("all_to_allv", 0, 10, 5, elements=10, **named).graph(host=False))
    assert (node.comm.in_splits, node.comm.out_splits) == expected


@pytest.mark.parametrize(
    ("operator", "kernel", "kind", "size"),
    [
        ("my::all_reduce", "ncclDevKernel_AllReduce_Sum", "all_reduce", 40),
        ("my::all_gather", "ncclDevKernel_AllGather_RING", "all_gather", 40),
        ("my::reduce_scatter", "ncclDevKernel_Generic", "reduce_scatter", 400),
        ("my::all_gather_matmul", "ncclDevKernel_AllGather_RING", "all_gather", 40),
        ("my::fused_reduce_scatter", "ncclDevKernel_Generic", "reduce_scatter", -1),
        ("my::all_to_all", "ncclDevKernel_SendRecv", "all_to_all", -1),
        ("my::all_gather", "ncclDevKernel_AllReduce_Sum", "all_reduce", -1),
        ("my::other", "ncclDevKernel_Generic", "unknown", -1),
    ],
)
def test_a_kernel_without_a_call_has_the_size_of_an_operator_named_for_its_collective(
    trace, operator, kernel, kind, size
):
    second = tensor(1 if "matmul" in operator else 100)
    (node,) = comms(
        trace.op(operator, 0, 10, tensor(10), second, tensor(2), tensor(9999)).launch(kernel, 2, 10, 5).graph()
    )
    assert (node.comm.kind, node.comm.bytes, node.comm.is_inferred) == (kind, size, True)


def test_the_longest_kernel_of_a_call_carries_it(trace):
    trace.record("allreduce", 0, tensor(10), dur=20).launch("first", 2, 1000, 50).launch("second", 6, 1050, 40)
    assert [(node.name, node.comm.kind) for node in comms(trace.graph())] == [
        ("first", "all_reduce"),
        ("second", "unknown"),
    ]


def test_copies_between_gpus_share_the_collective_that_they_run(trace):
    trace.record("all_gather", 0, tensor(25), dur=30)
    for at, name in enumerate(["PtoP", "PtoP", "PtoP", "DtoD"]):
        trace.work(f"Memcpy {name}", 40 + 5 * at, 5, trace.call("cudaMemcpyAsync", 2 + 5 * at), cat="gpu_memcpy")
    graph = trace.graph()
    shares = [(node.comm.bytes, node.comm.is_inferred, node.comm.sequence) for node in comms(graph)]
    assert shares == [(33, True, -1), (33, True, -1), (34, True, -1)]
    assert [note.count for note in graph.info.account.notes if note.key == "peer_copies"] == [3]


@pytest.mark.parametrize(
    ("world", "named", "expected"),
    [
        (2, {"In split size": "[1, 0, 3]", "Out msg nelems": 5}, [("send", 4, 0), ("send", 12, 0), ("recv", 20, 0)]),
        (2, {"Out split size": "[2]"}, [("send", 40, 0), ("recv", 8, 0)]),
        (3, {}, [("send_recv", 40, -1)]),
    ],
)
def test_a_batch_of_torchcomms_is_its_sends_and_receives_if_there_is_one_peer(tmp_path, world, named, expected):
    trace = Trace(tmp_path, 1, world)
    named |= {"Collective name": "batch_op_issue", "dtype": "Float", "In msg nelems": 10, "Group size": world}
    graph = trace.op("record_param_comms", 0, 10, named=named).launch("nccl", 2, 10, 5).graph(host=False)
    assert [(node.comm.kind, node.comm.bytes, node.comm.peer) for node in comms(graph)] == expected
    assert [node.comm.is_inferred for node in comms(graph)] == [world == 3] * len(expected)


def test_a_shared_kernel_takes_only_the_calls_since_the_last_wait_on_its_thread_that_move_data(tmp_path):
    trace = Trace(tmp_path, groups={"0": (0, 1), "1": (0,)})
    trace.record("allreduce", 0, tensor(1)).wait(10).record("allreduce", 20, tensor(0), seq=2)
    trace.record("allreduce", 30, tensor(10), group="1", size=1).record("allreduce", 40, tensor(100), seq=3)
    trace.record("broadcast", 50, tensor(7), seq=4).record("allreduce", 60, tensor(1000), seq=5)
    graph = (
        trace.op("nccl:coalesced", 70, 9).launch("nccl", 72, 80, 5).record("allreduce", 90, tensor(3), seq=6).graph()
    )
    found = [(node.name, node.comm.bytes, node.inclusive // 1000) for node in comms(graph)]
    marks = [("[all_reduce]", size, 0) for size in (4, 0, 40, 12)]
    assert found == [*marks[:3], ("nccl", 4400, 5), ("[broadcast]", 28, 5), marks[3]]
    assert [note.count for note in graph.info.account.notes if note.key == "calls_without_device_event"] == [2]


WORLD = Group("0", 4, (0, 1, 2, 3))
PAIR, OTHER_PAIR = Group("1", 2, (0, 1), "tensor_parallel", pointer=55), Group("2", 2, (0, 2), "expert")
ALONE = Group("3", 1, (0,))


def registry_of(*groups, world=4):
    return GroupRegistry(DistributedInfo(rank=0, world_size=world, groups=list(groups)), Notes())


@pytest.mark.parametrize(
    ("listed", "fields", "stream", "expected"),
    [
        ([WORLD, PAIR], {"pointer": 55}, None, PAIR),
        ([WORLD, PAIR], {"pointer": 55, "group_size": 2}, None, PAIR),
        ([WORLD, PAIR], {"pointer": 55, "group_size": 4}, None, Group("@55", 4, (0, 1, 2, 3))),
        ([WORLD, PAIR], {"group_size": 2}, 20, PAIR),
        ([PAIR, ALONE], {}, 20, PAIR),
        ([ALONE], {}, 20, ALONE),
        ([WORLD, PAIR], {"group_size": 3, "group_ranks": (0, 2, 3)}, 20, Group("@stream 20", 3, (0, 2, 3))),
        ([PAIR, WORLD], {}, None, WORLD),
        ([], {"group_size": 2}, None, Group("@unrecorded")),
        ([PAIR], {"group_name": "1", "group_size": 3, "group_ranks": (2, 3), "group_description": "x"}, None, PAIR),
        (
            [],
            {"group_name": "9", "group_size": 3, "group_ranks": (2, 3), "group_description": "x"},
            None,
            Group("9", 3, (), "x"),
        ),
    ],
)
def test_a_calls_group_is_known_by_its_name_its_pointer_its_size_or_its_stream(listed, fields, stream, expected):
    assert registry_of(*listed).group_of(Arguments(**fields), "", stream) == expected


@pytest.mark.parametrize(
    ("listed", "kind", "size", "expected", "is_guess"),
    [
        ([WORLD, PAIR, OTHER_PAIR], "all_reduce", 0, (2, (0, 1)), True),
        ([WORLD, PAIR, OTHER_PAIR], "all_to_all", 2, (2, (0, 2)), False),
        ([WORLD, PAIR], "all_reduce", 4, (4, (0, 1, 2, 3)), False),
        ([ALONE], "all_reduce", 0, (4, (0, 1, 2, 3)), True),
        ([], "all_reduce", 4, (4, (0, 1, 2, 3)), False),
        ([], "all_reduce", 2, (2, ()), False),
        ([WORLD, OTHER_PAIR], "all_reduce", 0, None, False),
    ],
)
def test_a_librarys_own_kernels_most_likely_use_the_group_that_suits_them(listed, kind, size, expected, is_guess):
    registry = registry_of(*listed)
    group = registry.groups.get(registry.group_of_kernel(CommKernel("vLLM", kind, ""), size))
    assert (group and (group.size, group.ranks), len(list(registry.notes))) == (expected, is_guess)


def test_a_kernel_without_a_call_has_a_group_only_if_all_groups_have_the_same_members():
    registry = registry_of(WORLD, ALONE)
    registry.note_stream(20, "0")
    assert [registry.group_of_stream(stream) for stream in (20, 21)] == ["0", "@NCCL"]
    assert [registry_of(*listed).group_of_stream(20) for listed in ([], [WORLD, PAIR], [Group("5", 2)])] == [""] * 3


@pytest.mark.parametrize(
    ("group", "listed", "fields", "peer"),
    [
        (OTHER_PAIR, [], {"peer": 0, "local_rank": 1}, 0),
        (OTHER_PAIR, [], {"local_rank": 1}, 2),
        (OTHER_PAIR, [], {"local_rank": 0}, 0),
        (OTHER_PAIR, [], {"local_rank": 2}, -1),
        (OTHER_PAIR, [], {}, -1),
        (Group("9", 2), [], {"local_rank": 1}, -1),
        (Group("9"), [WORLD, ALONE], {"local_rank": 1}, -1),
        (Group("9"), [WORLD, Group("9")], {"local_rank": 1}, 1),
    ],
)
def test_a_peers_place_in_its_group_gives_its_rank_only_where_the_members_are_known(group, listed, fields, peer):
    assert registry_of(*listed).global_peer(group, Arguments(**fields)) == peer


def test_groups_keep_their_numbers_and_those_without_one_count_down_from_the_limit():
    groups = [Group(name, 2) for name in ("0", "1997", "@a", "@b")]
    assert number_groups(groups, 4) == {"0": "2000", "1997": "1997", "@a": "1998", "@b": "1996"}
    assert 0 < int(number_groups([Group("2000", 2)], 4)["2000"]) < 2000
    sole = [
        (Group("7"), 4),
        (Group("7", 4), 4),
        (Group("7", 2, (0, 1)), None),
        (Group("7", 2, (0, 2)), None),
        (PAIR, 4),
    ]
    assert [number_groups([group], world)[group.name] for group, world in sole] == ["0", "0", "0", "7", "1"]


def test_a_groups_collectives_on_two_streams_keep_their_order_and_a_send_to_itself_sends_nothing(trace):
    trace.collective("allreduce", 0, 10, 500).collective("allreduce", 20, 30, 5, stream=21, seq=2)
    graph = trace.collective("allreduce", 40, 50, 5, stream=21, seq=3).collective("send", 60, 70, 5, stream=22).graph()
    first, *others = comms(graph)
    assert [[edge.source for edge in node.edges if edge.kind == "order"] for node in others] == [[first.id], [], []]
    assert others[-1].comm.simulated.stand_in and not first.comm.is_mark
    assert "groups_file_needed" not in {note.key for note in graph.info.account.notes}
