"""Each field of the linked JSON that is written, and what is read from ours and from Chakra's."""

import json

import pytest
from helpers import EPOCH, tensor
from tables import counts, json_file, rows

from chakra_tools import ChakraError
from chakra_tools.convert import events as ev
from chakra_tools.convert.link.reader import read_linked
from chakra_tools.convert.link.writer import write_linked

PROCESS, THREAD = (f"[pytorch|profiler|execution_trace|{what}]" for what in ("process", "thread"))


@pytest.fixture
def linked(trace):
    trace.op("aten::mm", 0, 100, tensor(4), seq=3)
    trace.op("only in Kineto", 10, 20.5, twin=False, seq=4)
    trace.op("aten::only_in_the_execution_trace", 0, 0, kineto=False)
    trace.work("gemm", 50, 100.25, trace.call("cudaLaunchKernel", 12, 2), stream=9)["args"] |= {
        "device": 1,
        "grid": [2],
    }
    trace.work("unlaunched", 60, 10, 5, cat="gpu_memcpy")["args"]["bytes"] = 64
    trace.op("aten::add", 40, 10, tid=2)
    return trace.link()


def written(linked, folder):
    write_linked(linked, folder / "linked.json")
    return json.loads((folder / "linked.json").read_text())


def attrs(node, *names):
    values = {attr["name"]: attr["value"] for attr in node["attrs"]}
    return tuple(values[name] for name in names)


def test_every_node_has_an_id_of_its_own_and_hangs_on_its_thread_or_its_operator(linked, tmp_path):
    content = written(linked, tmp_path)
    names = {node["id"]: node["name"] for node in content["nodes"]}
    assert [
        (node["id"], node["name"], names[node["ctrl_deps"]], *attrs(node, "tid", "rf_id", "seq_id"))
        for node in content["nodes"]
    ] == [
        (13, "aten::only_in_the_execution_trace", PROCESS, 1, 13, -1),
        (18, PROCESS, PROCESS, 0, 0, -1),
        (19, THREAD, PROCESS, 1, 0, -1),
        (20, THREAD, PROCESS, 2, 0, -1),
        (10, "aten::mm", THREAD, 1, 10, 3),
        (21, "only in Kineto", "aten::mm", 1, 12, 4),
        (22, "cudaLaunchKernel", "only in Kineto", 1, 0, -1),
        (17, "aten::add", THREAD, 2, 17, -1),
        (23, "gemm", "only in Kineto", 1, 12, 4),
        (24, "unlaunched", PROCESS, 0, 0, -1),
    ]
    assert [content[key] for key in ("pid", "start_ts", "finish_ts")] == [77, 0, 0]
    assert content["link"]["node_count"] == 10


def test_times_are_microseconds_since_the_epoch_and_a_link_has_the_rest(linked, tmp_path):
    nodes = {node["name"]: node for node in written(linked, tmp_path)["nodes"]}
    times = {
        name: (node["ts"] - EPOCH, node["inclusive_dur"], node["exclusive_dur"])
        for name, node in nodes.items()
        if "ts" in node
    }
    assert times == {
        "aten::mm": (0, 100, 79.5),
        "only in Kineto": (10, 20.5, 20.5),
        "cudaLaunchKernel": (12, 2, 2),
        "aten::add": (40, 10, 10),
        "gemm": (50, 100.25, 100.25),
        "unlaunched": (60, 10, 10),
    }
    link = {"kind": "operator", "start_ns": 0, "end_ns": 100_000, "thread": 1, "twin": True, "sequence": 3}
    assert nodes["aten::mm"]["link"] == link
    link = {"kind": "kernel", "start_ns": 50_000, "end_ns": 150_250, "correlation": 1001, "device": 1}
    assert nodes["gemm"]["link"] == link | {"launch": 22, "grid": [2]}
    assert [nodes["gemm"][key] for key in ("cat", "ph", "stream")] == ["kernel", "X", 9]


def test_the_execution_trace_s_own_process_and_threads_are_kept(trace, tmp_path):
    for number, name, thread in ((1, PROCESS, 1), (3, THREAD, 2), (2, THREAD, 1)):
        trace.nodes.append({"id": number, "name": name, "ctrl_deps": 1, "attrs": [{"name": "tid", "value": thread}]})
    nodes = written(trace.op("aten::a", 0, 5).op("aten::b", 1, 5, tid=2).link(), tmp_path)["nodes"]
    assert [(node["id"], node["ctrl_deps"]) for node in nodes] == [(1, 1), (2, 1), (3, 1), (13, 2), (15, 3)]


def test_thousands_of_nodes_all_have_their_own_ids(trace, tmp_path):
    trace.op("step", 0, 9000)
    for at in range(0, 3300, 3):
        trace.launch("kernel", at, at + 2, 1)
    nodes = written(trace.link(host=False), tmp_path)["nodes"]
    assert [node["id"] for node in nodes] == list(range(1, 2 + 1 + 2 * 1100 + 1))


@pytest.mark.parametrize("is_rewritten", [False, True])
def test_what_was_written_is_read_back_even_after_another_tool_rewrote_it(linked, tmp_path, is_rewritten):
    content = written(linked, tmp_path)
    if is_rewritten:
        json_file(tmp_path / "linked.json", dict(reversed(content.items())))
    again = read_linked(tmp_path / "linked.json")
    assert rows(again.events, "start", "end", "thread", "parent", "exclusive", "rf_id", "sequence") == [
        ("aten::mm", 0, 100_000, 1, -1, 79_500, 10, 3),
        ("only in Kineto", 10_000, 30_500, 1, 0, 20_500, 12, 4),
        ("cudaLaunchKernel", 12_000, 14_000, 1, 1, 2000, 0, -1),
        ("aten::add", 40_000, 50_000, 2, -1, 10_000, 17, -1),
    ]
    assert again.operators.id[again.events.operator].tolist() == [10, 0, 0, 17]
    assert again.operators.id[again.untimed].tolist() == [13, 18, 19, 20]
    assert rows(again.work, "end", "kind", "device", "stream", "bytes", "operator", "launch") == [
        ("gemm", 150_250, ev.KERNEL, 1, 9, 0, 1, 2),
        ("unlaunched", 70_000, ev.COPY, 0, 7, 64, -1, -1),
    ]


@pytest.mark.parametrize(
    ("row", "damage", "words"),
    [
        (5, {"kind": "other"}, "node 21 is of an unknown kind"),
        (5, {"end_ns": 9999}, "node 21 ends before it starts"),
        (5, {"end_ns": 1 << 61}, "node 21 ends before it starts"),
        (9, {"start_ns": -(1 << 61)}, "node 24 ends before it starts"),
        (6, {"start_ns": 9999}, "node 22 is out of order"),
        (9, {"compiled": {"id": 1}}, "not every device event"),
        (None, {"origin_ns": 1 << 62}, "its window is no span of time"),
        (None, {"window_ns": {"start": 5, "host_end": 4, "end": 9}}, "its window is no span of time"),
        (None, {"node_count": 11}, "it has 10 of its 11 nodes"),
    ],
)
def test_damage_is_refused_with_the_node_that_has_it(linked, tmp_path, row, damage, words):
    content = written(linked, tmp_path)
    (content if row is None else content["nodes"][row])["link"].update(damage)
    with pytest.raises(ChakraError, match=words):
        read_linked(json_file(tmp_path / "damaged.json", content))


def test_an_event_s_own_time_is_never_negative_or_longer_than_the_event(linked, tmp_path):
    content = written(linked, tmp_path)
    for node, own_time in zip(content["nodes"][4:8], (-5, 21, None, 0.0016), strict=True):
        node["exclusive_dur"] = own_time
    assert read_linked(json_file(tmp_path / "odd.json", content)).events.exclusive.tolist() == [0, 20_500, 0, 2]


def node(number, name, ts=None, dur=None, parent=0, **more):
    return {"id": number, "name": name, "parent": parent, "tid": 1, "ts": ts, "dur": dur} | more


def read_chakra_s(folder, *nodes):
    return read_linked(json_file(folder / "linked.json", {"schema": "1.0.1", "nodes": nodes}))


def test_chakra_s_nodes_with_times_become_events_and_the_others_are_counted(tmp_path):
    linked = read_chakra_s(
        tmp_path,
        node(1, PROCESS, 5, 500),
        node(2, "## process_group:init ##"),
        node(3, "aten::earlier", 100, 10),
        node(3, "aten::mm", 100, 1, inclusive_dur=50),
        node(4, "mine", 110, 0, scope=7),
        node(5, "gloo:all_reduce", 200, 20),
        node(6, "aten::at_zero", 0, 5),
        node(7, "aten::endless", 100),
    )
    assert rows(linked.events, "start", "end", "kind") == [
        ("aten::mm", 100_000, 150_000, ev.OPERATOR),
        ("mine", 110_000, 110_000, ev.ANNOTATION),
        ("gloo:all_reduce", 200_000, 220_000, ev.SPAN),
    ]
    assert (linked.origin, linked.window.start, linked.window.host_end, linked.window.end) == (
        0,
        100_000,
        220_000,
        220_000,
    )
    assert (linked.matching.operators, linked.matching.matched, linked.untimed.tolist()) == (5, 3, [0, 1, 6, 7])
    assert counts(linked.notes) == {"linked_by_chakra": None, "untimed_nodes": 2}


def test_a_launch_is_guessed_five_microseconds_before_its_kernel_and_within_its_operator(tmp_path):
    linked = read_chakra_s(
        tmp_path,
        node(1, "aten::mm", 100, 50),
        node(2, "late", 300, 10, 1, cat="kernel", stream=7),
        node(3, "soon", 102, 1, 1, cat="gpu_memset", args={"stream": 8}),
        node(4, "middle", 120, 10, 1, cat="gpu_memcpy", stream=7),
        node(5, "no one's", 200, 10, 9, cat="kernel", stream=7),
    )
    launches = [(start, end) for _, start, end in rows(linked.events, "start", "end")[1:]]
    assert launches == [(100_000, 100_001), (115_000, 115_001), (149_999, 150_000)]
    assert rows(linked.work, "kind", "stream", "launch", "operator") == [
        ("soon", ev.MEMSET, 8, 1, 0),
        ("middle", ev.COPY, 7, 2, 0),
        ("no one's", ev.KERNEL, 7, -1, -1),
        ("late", ev.KERNEL, 7, 3, 0),
    ]
    assert (linked.window.host_end, linked.window.end) == (150_000, 310_000)


def test_work_without_a_stream_takes_the_first_free_one_of_its_sort(tmp_path):
    work = [("a", 200, 30), ("b", 210, 30), ("nccl1", 211, 30), ("nccl2", 212, 30), ("c", 220, 5), ("d", 230, 5)]
    nodes = [node(number, *one, 1, cat="kernel") for number, one in enumerate(work, 2)]
    linked = read_chakra_s(tmp_path, node(1, "aten::mm", 100, 50), *nodes)
    assert (linked.work.stream.tolist(), counts(linked.notes)["streams_guessed"]) == ([0, 2, 1, 3, 4, 0], 6)


def test_work_that_overlaps_on_its_stream_queues_up(tmp_path):
    work = [("a", 200, 30), ("b", 210, 20), ("c", 215, 10), ("d", 260, 5), ("e", 300, 5)]
    nodes = [node(number, *one, 1, cat="kernel", stream=7) for number, one in enumerate(work, 2)]
    linked = read_chakra_s(tmp_path, node(1, "aten::mm", 100, 50), *nodes)
    spans = [(start // 1000, end // 1000) for _, start, end in rows(linked.work, "start", "end")]
    assert spans == [(200, 230), (230, 250), (250, 260), (260, 265), (300, 305)]
    assert counts(linked.notes)["work_moved_later"] == 2
