"""The host's threads: the main one, the bursts of the others, and who waits for whom. Times are microseconds."""

import pytest
from helpers import plain, tensor, tensors

from chakra_tools.convert.graph.threads import survey_threads

BACKWARD = "autograd::engine::evaluate_function: Mm"
OBJECT = "<Object>", [], "Object"


def survey(trace):
    """Return the main thread, the passive ones, and each burst's events, times and awaited stretches."""
    linked = trace.link(host=False)
    zero = linked.window.start
    found = survey_threads(linked.events)
    bursts = [
        (
            burst.first,
            burst.last,
            (burst.start - zero) / 1000,
            (burst.end - zero) / 1000,
            [((start - zero) / 1000, (end - zero) / 1000) for start, end in burst.awaited],
        )
        for burst in found.bursts
    ]
    return found.main, found.passive, bursts


def chain(graph, lane=1):
    return [(node.name, node.duration / 1000) for node in graph.nodes if node.on_host and node.lane == lane][:-1]


def test_up_to_fifty_microseconds_after_an_operator_stay_on_it_and_more_are_a_gap(trace):
    trace.op("aten::a", 0, 100).op("aten::b", 150, 100).op("aten::c", 301, 100).op("aten::d", 310, 10)
    assert chain(trace.graph()) == [
        ("aten::a", 150),
        ("aten::b", 100),
        ("[host gap]", 51),
        ("aten::c", 9),
        ("aten::d", 10),
        ("[host gap]", 81),
    ]


@pytest.mark.parametrize(
    ("first", "second", "main"),
    [
        (["aten::a"], ["aten::a", "aten::b"], 2),
        (["aten::a"], [BACKWARD, "aten::a", "aten::b"], 1),
        (["ProfilerStep#1", "aten::a"], ["aten::a", "aten::b", "aten::c"], 1),
        (["aten::a", "region", "region", "region"], ["aten::a", "aten::b"], 2),
    ],
)
def test_the_main_thread_has_the_steps_or_does_not_begin_with_backward_or_has_most_operators(
    trace, first, second, main
):
    for thread, names in enumerate((first, second), 1):
        for place, name in enumerate(names):
            trace.op(name, place, 100 - 2 * place, tid=thread)
    assert survey(trace)[0] == main


def test_a_burst_ends_only_where_the_main_thread_ran_in_a_pause(trace):
    trace.op("ProfilerStep#1", 0, 900).op(BACKWARD, 100, 100, tid=2).op("aten::mm", 110, 10, tid=2)
    trace.op(BACKWARD, 250, 50, tid=2).op("aten::a", 300, 10).op(BACKWARD, 400, 100, tid=2).op("aten::b", 450, 10)
    assert survey(trace) == (1, set(), [(1, 3, 100, 300, [(100, 300)]), (5, 5, 400, 500, [])])


def test_the_main_thread_waits_around_its_own_parts_of_backward(trace):
    trace.op("ProfilerStep#1", 0, 900).op(BACKWARD, 10, 20).op(BACKWARD, 100, 500, tid=2)
    trace.op(BACKWARD, 200, 100).op(BACKWARD, 210, 10).op(BACKWARD, 300, 50).op(BACKWARD, 400, 200).op(
        BACKWARD, 700, 10
    )
    assert survey(trace)[2] == [(2, 2, 100, 600, [(100, 200), (350, 400)])]


def test_a_main_thread_in_a_runtime_call_waits_for_no_other_thread(trace):
    trace.op("ProfilerStep#1", 0, 900).launch("k", 1, 5, 400).call("cudaDeviceSynchronize", 50, 400)
    trace.op("aten::a", 100, 100, tid=2).op("aten::b", 450, 100, tid=2)
    assert [burst[2:] for burst in survey(trace)[2]] == [(100, 200, []), (450, 550, [(450, 550)])]


def test_an_annotation_that_stays_open_while_the_main_thread_runs_keeps_no_thread_busy(trace):
    trace.op("ProfilerStep#1", 0, 900).op("region", 100, 500, tid=2).op("aten::a", 110, 40, tid=2)
    trace.op("aten::main", 200, 10).op("aten::b", 300, 50, tid=2).op("idle", 50, 10, tid=3)
    _, passive, bursts = survey(trace)
    assert (passive, [burst[2:4] for burst in bursts]) == ({3}, [(100, 150), (300, 350)])


def feeder(trace, late=50, items=4, others=0, pauses=None, idle="aten::mm"):
    """A thread makes an item every 100,000, and the main one trains on it for the first 90,000 of the next."""
    trace.op("ProfilerStep#1", 0, 100_000 * items + 50_000).op(idle, 10, 89_990)
    for number in range(items):
        at = 100_000 * number
        begin = at + (pauses if pauses is not None and number else 0)
        trace.op("load", begin, at + 100_000 - begin, tid=2)
        trace.op(idle, at + 100_000 + late, (90_000 if number < items - 1 else 50_000) - late)
    for number in range(others):
        trace.op("load", 100_000 * items + 10 * number + 2000, 5, tid=2)
    return survey(trace)


def test_the_main_thread_waits_for_each_item_from_when_it_falls_silent(trace):
    _, passive, bursts = feeder(trace, items=2)
    assert (passive, bursts) == (set(), [(1, 3, 0, 200_000, [(90_000, 100_000), (190_000, 200_000)])])


def test_a_feeder_that_goes_on_only_once_its_item_is_taken_has_a_burst_for_each(trace):
    assert feeder(trace, items=3, pauses=250)[2] == [
        (1, 1, 0, 100_000, [(90_000, 100_000)]),
        (4, 4, 100_250, 200_000, [(190_000, 200_000)]),
        (6, 6, 200_250, 300_000, [(290_000, 300_000)]),
    ]


@pytest.mark.parametrize(
    ("options", "bursts"),
    [
        ({"late": 1333}, 1),  # 200 and a tenth of the wait of 11,333
        ({"late": 1334}, 0),
        ({"items": 1}, 0),
        ({"pauses": 251}, 1),
        ({"pauses": 95_000}, 0),  # the threads take turns
        ({"late": 1000, "others": 41}, 1),  # chance would give a tenth as many coincidences
        ({"late": 1000, "others": 42}, 0),
    ],
)
def test_a_thread_feeds_only_if_its_items_wake_the_main_one_promptly_and_beyond_chance(trace, options, bursts):
    assert len(feeder(trace, **options)[2]) == bursts


def gloo(trace, name="allreduce_", span="all_reduce", mode=(), start=35, end=4035, at=10, size=64):
    middle = [plain(1), plain(0)] if name in ("send", "recv_") else [OBJECT, *map(plain, mode), plain(-1)]
    trace.op(f"c10d::{name}", at, 20, tensors(tensor(size)), OBJECT, *middle)
    return trace.op(f"gloo:{span}", start, end - start, tensor(size), tid=5)


def waits(trace):
    graph = trace.op("ProfilerStep#1", 0, 9000).graph()
    found = [node for node in graph.nodes if node.name == "[wait]"]
    assert [node.comm.awaited_by for node in graph.nodes if node.comm and node.comm.awaited_by] == [n.id for n in found]
    return [(node.start / 1000, node.end / 1000, node.edges[0].inferred) for node in found]


@pytest.mark.parametrize(
    ("mode", "after", "expected"),
    [
        ([False], [("aten::a", 8000, 10)], [(30, 4035, False)]),
        ([], [("aten::a", 8000, 10)], [(30, 4035, True)]),  # the call may block, and nothing follows it
        ([True], [("aten::a", 8000, 10)], []),
        ([True], [("aten::a", 5036, 10)], [(30, 4035, True)]),  # within a quarter of the wait
        ([True], [("aten::a", 5037, 10)], []),
        ([True], [("aten::a", 100, 3800), ("aten::b", 4335, 10)], [(3900, 4035, True)]),
        ([True], [("aten::a", 100, 3800), ("aten::b", 4336, 10)], []),
        ([True], [("aten::a", 100, 10), ("aten::b", 3990, 10), ("aten::c", 4040, 10)], [(110, 4035, True)]),
        ([True], [("aten::a", 100, 3940)], []),
        ([], [("aten::a", 100, 10), ("aten::b", 8000, 10)], []),
        ([True], [("_c10d_functional::wait_tensor", 100, 8000)], [(100, 4035, False)]),
        (
            [True],
            [("aten::a", 100, 5000), ("copy_bucket_to_grad", 200, 10), ("copy_bucket_to_grad", 6000, 10)],
            [(6000, 6000, True)],
        ),
    ],
)
def test_a_caller_waits_for_a_span_if_it_must_or_resumes_soon_after(trace, mode, after, expected):
    gloo(trace, mode=mode)
    for event in after:
        trace.op(*event)
    assert waits(trace) == expected


@pytest.mark.parametrize(("busy", "since"), [(("aten::a", 100, 900), 1000), (("aten::a", 100, 5000), 4035)])
def test_a_receive_starts_with_its_call_and_is_awaited_where_its_span_closes(trace, busy, since):
    gloo(trace, "recv_", "recv").op(*busy)
    assert waits(trace) == [(since, 4035, False)]
    (span,) = (node for node in trace.graph().nodes if node.comm)
    assert (span.start, span.inclusive, span.duration) == (10_000, 4_025_000, 4_025_000)


@pytest.mark.parametrize("ids", [True, False])
def test_spans_queue_for_their_worker_and_belong_to_the_call_of_their_kind_and_size(trace, ids):
    trace.ids = ids
    gloo(gloo(trace, mode=[True], end=500), "broadcast_", "broadcast", at=40, start=503, end=900, size=8)
    gloo(trace, mode=[True], at=70, start=1000, end=1200, size=16)
    graph = trace.op("ProfilerStep#1", 0, 9000).graph()
    by_id = {node.id: node for node in graph.nodes}
    spans = [node for node in graph.nodes if node.comm]
    assert [(by_id[node.comm.issued_by].start // 1000, node.comm.bytes, node.duration // 1000) for node in spans] == [
        (10, 256, 470),
        (40, 32, 400),
        (70, 64, 210),
    ]
    assert [[by_id[source].name for source in node.after] for node in spans] == [[], ["gloo:all_reduce"], ["[stall]"]]


def test_each_of_a_calls_spans_moves_its_own_part_and_one_without_a_call_stands_alone(trace):
    trace.op("gloo:broadcast", 1, 5, tensor(3), tid=6)
    trace.op("c10d::reduce_scatter_", 10, 20, tensors(tensor(8)), tensors(tensor(8), tensor(10)), OBJECT)
    trace.op("gloo:all_reduce", 35, 100, tensor(8), tid=5).op("gloo:all_reduce", 140, 100, tensor(10), tid=5)
    spans = [node for node in trace.op("ProfilerStep#1", 0, 9000).graph().nodes if node.comm]
    assert [(node.comm.kind, node.comm.bytes, node.edges[0].inferred) for node in spans] == [
        ("broadcast", 12, True),
        ("reduce_scatter", 32, False),
        ("reduce_scatter", 40, False),
    ]
