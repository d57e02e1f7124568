"""Device times that are mended, runtime calls that are kept, the window, and memory events. Times are microseconds."""

import pytest
from helpers import EPOCH, PID, names_of, tensor

from chakra_tools.records import Memory, Site


def microseconds(linked, times):
    return ((times + linked.origin - EPOCH * 1000) / 1000).tolist()


def noted(linked):
    return {note.key: note.count for note in linked.notes}


def mended(trace, *items):
    """An item is a kernel's launch, start, end and perhaps stream, or else a sync's name, start, end and record."""
    trace.op("step", 0, 100_000)
    for number, (first, start, end, *more) in enumerate(items):
        if isinstance(first, str):
            trace.call(f"cuda{first}Synchronize", start, end - start, sync=more[0] if more else None)
        else:
            trace.launch(f"k{number:02}", first, start, end - start, *more)
    linked = trace.link(host=False)
    times = (microseconds(linked, column) for column in (linked.work.start, linked.work.end))
    return [tuple(span) for _, *span in sorted(zip(names_of(linked.work), *times, strict=True))], noted(linked)


CLOCK, OVERLONG = {"device_clock": None}, {"work_overlong": None}
CASES = {
    "an early clock is set by its earliest kernel": (
        [(1000, 900, 910), (2000, 1905, 1915)],
        [(1000, 1010), (2005, 2015)],
        CLOCK,
    ),
    "two microseconds are rounding": ([(1000, 998, 1010), (2000, 1998, 2010)], None, {}),
    "an outlier does not set the clock": (
        [(1000, 900, 910), (2000, 1890, 1910), (3000, 2780, 2800), (9000, 5000, 5010)],
        [(1120, 1130), (2110, 2130), (3000, 3020), (9002, 9012)],
        CLOCK | {"work_before_launch": 1},
    ),
    "a kernel over twice as early as the usual one is an outlier": (
        [(1000, 900, 910), (2000, 1890, 1910), (3000, 2759, 2779)],
        [(1010, 1020), (2000, 2020), (3002, 3022)],
        CLOCK | {"work_before_launch": 1},
    ),
    "a sole kernel sets the clock": ([(1000, 900, 910)], [(1000, 1010)], CLOCK),
    "one early kernel among others moves behind its launch and its stream": (
        [(900, 905, 1050), (1000, 100, 110), (1040, 1058, 1070)],
        [(905, 1050), (1050, 1060), (1058, 1070)],
        {"work_before_launch": 1},
    ),
    "the first kernel of a stream moves behind its launch": (
        [(1000, 100, 110), (2000, 2005, 2010)],
        [(1002, 1012), (2005, 2010)],
        {"work_before_launch": 1},
    ),
    "an early kernel stays if there is no room": ([(1000, 100, 200), (1010, 1099, 1110)], None, {}),
    "twenty microseconds early is noise": ([(1000, 980, 990), (2000, 2005, 2010)], None, {}),
    "a late clock is set midway between a sync and a launch": (
        [(1000, 1108, 1600), ("Device", 1010, 1500)],
        [(1108 - 103, 1600 - 103)],
        CLOCK,
    ),
    "a late clock leaves at most five microseconds before the sync's end": (
        [(1000, 1300, 1600), ("Device", 1010, 1500)],
        [(1300 - 105, 1600 - 105)],
        CLOCK,
    ),
    "a late clock may put a kernel within its launch": (
        [(1000, 1100, 1600), ("Stream", 1010, 1500)],
        [(1000, 1500)],
        CLOCK,
    ),
    "a late clock is set by the latest of the streams that a sync waits for": (
        [(1000, 1302, 1550), (1003, 1305, 1600, 8), ("Device", 1010, 1500)],
        [(1302 - 105, 1550 - 105), (1305 - 105, 1600 - 105)],
        CLOCK,
    ),
    "and by the sync that demands most, within the room that the quickest launch leaves": (
        [(1000, 1106, 1550), ("Device", 1010, 1500), (2000, 2300, 2600), ("Device", 2010, 2500)],
        [(1106 - 102, 1550 - 102), (2300 - 102, 2600 - 102)],
        CLOCK,
    ),
    "no clock is so late that its quickest kernel would start before its launch": (
        [(1000, 1005, 1100), (1003, 1300, 1600), ("Device", 1010, 1500)],
        [(1005, 1100), (1300, 1500)],
        OVERLONG,
    ),
    "an early clock may leave a sync late by its rounding": (
        [(1000, 900, 1402), ("Device", 1010, 1500)],
        [(1000, 1502)],
        CLOCK,
    ),
    "a kernel that outlasts its sync is clipped": (
        [(1000, 1005, 1521), ("Device", 1010, 1500)],
        [(1005, 1500)],
        OVERLONG,
    ),
    "within the noise it is not": ([(1000, 1005, 1520), ("Device", 1010, 1500)], None, {}),
    "nor if the sync's stream is a guess": ([(1000, 1005, 1900), ("Stream", 1010, 1500)], None, {}),
    "a recorded stream clips only its own": (
        [(1000, 1005, 1900), (1003, 1008, 1900, 8), ("Stream", 1010, 1500, {"stream": 8})],
        [(1005, 1900), (1008, 1500)],
        OVERLONG,
    ),
    "a short sync of an unknown stream tells nothing": ([(1000, 1100, 1120), ("Stream", 1010, 1030)], None, {}),
    "a longer one waited for the stream that ends nearest": (
        [(990, 1300, 9000, 8), (1000, 1091, 1120), ("Stream", 1010, 1031)],
        [(1300 - 89, 9000 - 89), (1091 - 89, 1120 - 89)],
        CLOCK,
    ),
    "a drifting clock is mended between two syncs": (
        [
            *[(1000, 1005, 1490), ("Device", 1010, 1500)],
            *[(2000, 2102, 2300), (2005, 2300, 2600), ("Device", 2010, 2500)],
            *[(3000, 3005, 3490), ("Device", 3010, 3500)],
        ],
        [(1005, 1490), (2002, 2200), (2200, 2500), (3005, 3490)],
        {"device_clock_drift": 2},
    ),
    "so is one that drifts early, after an unrecorded stream's sync": (
        [(1000, 1005, 1499), ("Stream", 1010, 1500), (2000, 1900, 2300), ("Stream", 2010, 2500)],
        [(1005, 1499), (2000, 2400)],
        {"device_clock_drift": 1},
    ),
    "a drift within the noise stays": (
        [(1000, 1005, 1490), ("Device", 1010, 1500), (2000, 2022, 2520), ("Device", 2010, 2500)],
        None,
        {},
    ),
    "a drift is not mended while another stream runs on": (
        [(1000, 1005, 1490), ("Device", 1010, 1500), (1990, 2200, 9000, 8), (2000, 2102, 2600), ("Stream", 2010, 2500)],
        None,
        {},
    ),
    "nor if that would put it before earlier work's end": (
        [(990, 995, 2050, 8), (1000, 1005, 1490), ("Stream", 1010, 1500), (2000, 2102, 2600), ("Stream", 2010, 2500)],
        None,
        {},
    ),
    "a kernel that outlasts the next is clipped": ([(10, 15, 221), (20, 100, 200)], [(15, 100), (100, 200)], OVERLONG),
    "unless by no more than the noise": ([(10, 15, 220), (20, 100, 200)], None, {}),
    "or work that starts at its end confirms it": ([(10, 15, 900), (20, 100, 200), (30, 910, 920)], None, {}),
    "which may be rounded": ([(10, 15, 900), (20, 100, 200), (30, 898, 920)], None, {}),
    "later work confirms nothing": (
        [(10, 15, 900), (20, 100, 200), (30, 911, 920)],
        [(15, 100), (100, 200), (911, 920)],
        OVERLONG,
    ),
    "nor does work that follows other work": (
        [(10, 15, 900), (20, 100, 200), (25, 200, 890), (30, 900, 920)],
        [(15, 100), (100, 200), (200, 890), (900, 920)],
        OVERLONG,
    ),
    "a dependent launch starts when the one ahead ends": (
        [(10, 15, 100), (20, 97, 200), (30, 198, 300), (40, 150, 400, 8)],
        [(15, 100), (100, 200), (198, 300), (150, 400)],
        {"dependent_launch": 1},
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_device_times_that_cannot_be_true_are_mended(trace, case):
    items, expected, notes = CASES[case]
    as_given = [item[1:3] for item in items if not isinstance(item[0], str)]
    assert mended(trace, *items) == (expected or as_given, notes)


def test_three_clipped_kernels_are_named_and_the_rest_counted_and_a_clock_says_its_offset(trace):
    mended(trace, *((100 * number, 100 * number + 2000, 9000 - 100 * number) for number in range(6)))
    trace.launch("other device", 5000, 4700, 10).events[-1]["args"]["device"] = 1
    texts = [str(note) for note in trace.link(host=False).notes]
    assert texts[0].startswith("repaired: the clock of device 1 is 300.0 µs early")
    assert texts[1] == "repaired: 'k00' claims 7.000 ms, past work or a sync that followed it; clipped to 0.100 ms"
    assert texts[4:] == ["repaired: further overlong device events, clipped: 2"]


def syncs(trace):
    linked = trace.op("step", 0, 5000).link(host=False)
    events = linked.events[linked.events.kind == 5]
    return list(zip(microseconds(linked, events.start), microseconds(linked, events.end), strict=True))


@pytest.mark.parametrize(
    ("polls", "work_ends", "around", "expected"),
    [
        ((100, 200, 299), 250, None, [(100, 300)]),
        ((100, 200, 298), 250, None, []),
        ((100, 200, 299), 180, None, [(100, 300)]),
        ((100, 200, 299), 179, None, []),
        ((100, 200, 299), 301, None, []),
        ((100, 299), 250, None, []),
        ((100, 299), 250, ("record_param_comms", 90, 300), [(100, 300)]),
        ((100, 200, 299), 250, ("aten::empty", 90, 300), []),
        ((100, 200, 299), 250, ("aten::earlier", 50, 10), [(100, 300)]),
        ((10, 20, 100, 200, 299, 400), 250, ("aten::between", 50, 10), []),
        ((10, 20, 100, 200, 299), 250, ("aten::between", 50, 10), [(100, 300)]),
    ],
)
def test_a_long_run_of_queries_that_ends_with_some_work_is_a_wait(trace, polls, work_ends, around, expected):
    trace.launch("k", 1, 5, work_ends - 5)
    if around:
        trace.op(*around)
    for at in polls:
        trace.call("cudaEventQuery", at)
    assert syncs(trace) == expected


@pytest.mark.parametrize(("resumes", "expected"), [(901, [(12, 901)]), (900, [])])
def test_deepep_waits_for_its_counts_if_the_host_resumes_near_that_kernels_end(trace, resumes, expected):
    assert syncs(trace.launch("deep_ep::notify_dispatch", 10, 15, 985).op("aten::empty", resumes, 5)) == expected


@pytest.mark.parametrize(
    ("at", "length", "is_kept"), [(100, 51, True), (100, 50, False), (160, 60, False), (1, 149, False)]
)
def test_a_last_long_launch_during_which_work_ends_was_blocked(trace, at, length, is_kept):
    trace.op("step", 0, 900).launch("k", 10, 15, 125).call("cudaLaunchKernel", at, length)
    assert len(trace.link(host=False).events) == 2 + is_kept


def launched_by(trace):
    linked = trace.op("step", 0, 900).link(host=False)
    starts = microseconds(linked, linked.events.start[linked.work.launch])
    return starts, noted(linked).get("shared_correlation")


@pytest.mark.parametrize(("start", "expected"), [(180, ([10, 200], 1)), (179, ([10, 10], None))])
def test_of_two_launches_with_one_id_the_latest_before_the_work_has_it(trace, start, expected):
    first = trace.launch("a", 10, 15, 5).correlation
    trace.correlation -= 1
    trace.call("cudaLaunchKernel", 200)
    trace.work("b", start, 5, first)
    assert launched_by(trace) == expected


def test_each_of_four_launches_with_one_id_keeps_its_own_work(trace):
    for at in (100, 200, 300, 400):
        trace.correlation = 0
        trace.launch(f"k{at}", at, at + 5, 5)
    assert launched_by(trace) == ([100, 200, 300, 400], 3)


@pytest.mark.parametrize("shares_the_id", [False, True])
def test_an_external_id_gives_work_to_its_own_operators_launch(trace, shares_the_id):
    first = trace.call("cudaLaunchKernel", 10)
    trace.correlation -= shares_the_id
    trace.call("cudaLaunchKernel", 20)
    trace.work("a", 30, 5, first), trace.work("b", 35, 5, first)
    for event, external_id in zip(trace.events, (1, 2, 2, 1), strict=True):
        event["args"]["External id"] = external_id
    assert launched_by(trace) == ([20, 10], 1)


def test_a_chosen_step_has_its_operators_and_the_work_that_it_launched_or_waited_behind(trace):
    for number in range(3):
        trace.op(f"ProfilerStep#{number}", 100 * number, 100)
    trace.launch("over", 10, 15, 85).launch("inherited", 20, 100, 30).launch("own", 150, 155, 100).launch(
        "next", 210, 255, 5
    )
    trace.op("aten::instant", 200, 0).op("aten::first", 100, 5)
    trace.work("beside", 250, 10, 5000, stream=8), trace.work("after", 255, 10, 5001, stream=9)
    trace.work("older", 120, 10, 5, stream=10)
    linked = trace.link(host=False, step=1)
    window = linked.window
    assert (window.host_end - window.start, window.end - window.start) == (100_000, 160_000)
    assert names_of(linked.events) == ["ProfilerStep#1", "aten::first", "cudaLaunchKernel", "aten::instant"]
    inherited = {"inherited": True, "older": True, "own": False, "beside": False}
    assert dict(zip(names_of(linked.work), linked.work.inherited.tolist(), strict=True)) == inherited
    assert noted(linked) == {"operators_outside": 2, "work_outside": 3, "inherited_work": 2, "work_without_launch": 1}


def test_the_window_is_the_step_that_the_execution_trace_covers_with_the_launches_up_to_the_next(trace):
    for number in range(3):
        trace.op(f"ProfilerStep#{number}", 100 * number, 80, twin=False).op(
            "aten::a", 100 * number + 10, 5, twin=number == 1
        )
        trace.launch("bare", 100 * number + 90, 100 * number + 95, 3)
    linked = trace.link()
    window = linked.window
    assert (window.host_end - window.start, window.end - window.start) == (92_000, 98_000)
    assert noted(linked) == {"operators_outside": 4, "work_outside": 2, "work_without_operator": 1}


def test_an_operator_has_its_time_less_its_childrens_and_an_instant_at_its_end_is_its_child(trace):
    trace.op("aten::outer", 0, 100).op("aten::a", 10, 30).op("aten::instant", 40, 0).op("aten::b", 50, 50)
    trace.op("aten::next", 100, 10).op("aten::in_next", 100, 0).launch("k", 55, 60, 5)
    events = trace.link(host=False).events
    assert (events.parent.tolist(), (events.exclusive // 1000).tolist()) == (
        [-1, 0, 1, 0, 3, -1, 5],
        [20, 30, 0, 50, 2, 10, 0],
    )


def test_an_operator_after_very_deep_nesting_finds_its_parent(trace):
    trace.op("aten::outer", 0, 1000).op("aten::after", 500, 5)
    for depth in range(1, 50):
        trace.op("aten::deep", depth, 200 - 2 * depth)
    assert trace.link(host=False).events.parent.tolist() == [*range(-1, 49), 0]


def test_a_batchs_annotation_that_was_left_open_ends_at_its_threads_next_operator(trace):
    trace.op("nccl:coalesced", 0, 500).op("aten::elsewhere", 10, 5, tid=2).op("aten::a", 30, 5).op(
        "nccl:coalesced", 40, 10
    )
    linked = trace.op("aten::b", 50, 5).link(host=False)
    assert (microseconds(linked, linked.events.end), noted(linked)) == ([30, 15, 35, 50, 55], {"batch_left_open": 1})


@pytest.mark.parametrize(
    ("at", "external_id", "thread"), [(12, 5, 1), (21, 5, 77), (9, 5, 77), (12, 6, 77), (12, 0, 77)]
)
def test_a_launch_on_an_unknown_thread_joins_the_operator_that_its_external_id_names(trace, at, external_id, thread):
    trace.op("step", 0, 100).op("aten::a", 10, 10, named={"External id": 5}).launch("k", at, 30, 5, tid=77)
    trace.events[-2]["args"]["External id"] = external_id
    trace.call("cudaEventRecord", 50, tid=88)
    linked = trace.link(host=False)
    assert (linked.events.thread[linked.work.launch].tolist(), noted(linked)["background_calls"]) == ([thread], 1)


def test_work_without_a_launch_belongs_to_the_operator_that_its_external_id_names_if_that_had_begun(trace):
    trace.op("step", 0, 100).op("aten::a", 10, 10, named={"External id": 5})
    for start, correlation, external_id in ((9, 70, 5), (10, 71, 5), (30, 5, 5), (40, 72, 0)):
        trace.work("k", start, 1, correlation)["args"]["External id"] = external_id
    assert trace.link(host=False).work.operator.tolist() == [-1, 1, -1, -1]


def test_an_operator_has_its_two_innermost_modules_and_its_line_and_backward_those_of_forward(trace):
    frames = [
        "nn.Module: Model_0",
        "nn.Module: Block_1",
        "model.py(3): outer",
        "nn.Module: Linear_2",
        "model.py(9): forward",
    ]
    trace.op("step", 0, 900)
    for depth, name in enumerate(frames):
        trace.span("python_function", name, depth, 100 - 10 * depth, 1)
    trace.op("aten::linear", 10, 20).op("aten::mm", 12, 5, seq=3).op("aten::relu", 64, 5).op("aten::bare", 100, 5)
    trace.op("autograd::engine::evaluate_function: MmBackward0", 200, 50, tid=2, seq=3)
    assert trace.link(host=False).sites == [
        Site("Block > Linear", "model.py(9): forward", [1, 5]),
        Site("Block > Linear", "model.py(3): outer", [3]),
    ]


def allocate(trace, at, growth, total=None, device=0, kind=1, reserved=0):
    arguments = {"Device Type": kind, "Device Id": device, "Bytes": growth}
    arguments |= {} if total is None else {"Total Allocated": total, "Total Reserved": reserved}
    event = {"ph": "i", "cat": "cpu_instant_event", "name": "[memory]", "pid": PID, "tid": 1, "ts": EPOCH + at}
    trace.events.append(event | {"args": arguments})


def test_memory_events_give_the_peak_of_the_fullest_gpu_within_the_window(trace):
    trace.op("aten::a", 10, 10).op("aten::b", 30, 10).launch("k", 32, 35, 15)
    for at, total, reserved in ((5, 9000, 9000), (10, 300, 400), (31, 700, 800), (50, 100, 800), (51, 9000, 9000)):
        allocate(trace, at, 1, total, reserved=reserved)
    allocate(trace, 12, 1, 600, device=1), allocate(trace, 12, 1, 5000, kind=0)
    assert trace.link(host=False).memory == Memory("kineto", 700, [(0, 300), (1, 700), (2, 100)], reserved=800)


@pytest.mark.parametrize("on_gpu", [False, True])
def test_memory_events_without_totals_add_up_to_a_part_of_the_peak(trace, on_gpu):
    trace.op("aten::a", 10, 10).op("aten::b", 30, 10)
    if on_gpu:
        trace.launch("k", 38, 40, 1)
    allocate(trace, 12, -50, kind=int(on_gpu)), allocate(trace, 31, 250, kind=int(on_gpu))
    assert trace.link(host=False).memory == Memory("kineto", 200, [(0, 0), (1, 200)], is_partial=True)


def test_lifetimes_tell_what_a_recorded_peak_is_made_of(trace):
    def returning(result):
        trace.nodes[-1]["outputs"] = {"values": [result[0]], "shapes": [result[1]], "types": [result[2]]}

    weight, hidden = tensor(10, 10, storage=1), tensor(5, 10, storage=2)
    trace.op("aten::first", 0, 5).op("aten::t", 10, 5, weight)
    trace.op("aten::ones", 20, 5), returning(hidden)
    trace.op("aten::linear", 30, 5, hidden, weight).launch("k", 31, 35, 5).op("aten::last", 50, 5)
    parts = {"weights": 400, "activations": 200}
    assert trace.graph().info.memory == Memory("lifetimes", 600, [(1, 400), (3, 600), (5, 400)], parts)
    allocate(trace, 21, 1, 1000)
    assert trace.graph().info.memory == Memory("kineto", 1000, [(3, 1000)], {"weights": 400, "activations": 600})
    trace.events[-1]["args"]["Total Allocated"] = 399
    assert trace.graph().info.memory.parts == {}
