"""What XLA's devices ran, what their host did, and which rank each is. Times are microseconds."""

import json

import pytest
from test_hlo import CALLS, CONFIG, DOT, GEMM, proto_of
from xspace import BF16, F32, event, fields, listed, plane, write_space

from chakra_tools import ChakraError
from chakra_tools.byte_stream import ReadOptions
from chakra_tools.convert.events import COPY, KERNEL, MEMSET
from chakra_tools.convert.read import xla
from chakra_tools.convert.read.xla import planes
from chakra_tools.notes import Notes

ONE = (F32, 1)


def ranks_in(*paths, named=None):
    notes = Notes()
    return xla.ranks_in(list(paths), named or {}, ReadOptions(), notes), {note.key: note.count for note in notes}


def read_file(path, rank=0):
    notes = Notes()
    trace = xla.read(ranks_in(path)[0][rank], ReadOptions(), notes)
    for table in (trace.operators, trace.calls, trace.work):  # back to the times within the profile's first second
        table.start, table.end = (times + trace.origin % 10**9 for times in (table.start, table.end))
    return trace, {note.key: note.count for note in notes if note.key != "phases_unrecorded"}


@pytest.fixture
def read(tmp_path):
    return lambda *planes, rank=0: read_file(write_space(tmp_path / "h.xplane.pb", *planes), rank)


def spans(table, *columns):
    return [
        (
            table.name_of(row),
            table.start[row] / 1000,
            table.end[row] / 1000,
            *(getattr(table, key)[row] for key in columns),
        )
        for row in range(len(table))
    ]


def sources(trace):
    names = {op.id: trace.work.name_of(row) for row, op in enumerate(trace.work.compiled)}
    return {names[op.id]: [names[source] for source in op.after] for op in trace.work.compiled if op.after}


def program(*computations, **more):
    return plane("/host:metadata", labels={"jit_f(1)": {"Hlo Proto": proto_of(*computations, **more)}})


def op(text, start, dur, **shared):
    name, opcode, *operands = text.split()
    return event(f"%{name} = f32[1] {opcode}({', '.join(f'f32[1] %{one}' for one in operands)})", start, dur, shared)


def tpu(*ops, runs=((0, 9000),), core=0, more=None, **stats):
    modules = [event(f"jit_{name[0] if name else 'f'}(1)", start, dur) for start, dur, *name in runs]
    return plane(f"/device:TPU:{core}", {"XLA Modules": modules, "XLA Ops": list(ops)} | (more or {}), **stats)


def test_a_loop_gives_way_to_its_instructions_and_a_copy_without_a_cost_is_no_kernel(read):
    ops = op("loop while", 10, 30), op("a add", 10, 10), op("moved copy a", 20, 10, bytes_accessed=8)
    ops += op("empty while", 40, 10), op("free copy", 50, 10), event("call.3", 60, 10), op("b add moved", 65, 5)
    trace, notes = read(tpu(*ops, more={"Steps": [event("0", 0, 5)] * 2}))
    assert spans(trace.work, "kind") == [
        ("a", 10, 20, KERNEL),
        ("moved", 20, 30, KERNEL),
        ("empty", 40, 50, KERNEL),
        ("free", 50, 60, COPY),
        ("b", 65, 70, KERNEL),
    ]
    assert sources(trace) == {"moved": ["a"], "b": ["moved"]}
    assert notes == {"launches_unrecorded": None, "steps_from_runs": None, "other_lines": 2, "control_flow": 2}


def test_asynchronous_collectives_lie_on_lanes_of_their_own_from_start_to_done(read):
    trace, notes = read(
        tpu(
            op("a add", 10, 10),
            op("x all-reduce-start", 20, 1),
            op("y-start all-gather-start", 21, 1),
            op("c copy-start", 22, 1),
            op("x_done all-reduce-done x", 30, 1),
            op("y-done all-gather-done", 40, 0.999),
            op("z all-reduce-start", 41, 1),
            op("z_done all-reduce-done z", 50, 10),
            op("orphan all-reduce-done gone", 60, 10),
            op("open all-reduce-start", 70, 1),
            op("c_done copy-done c", 80, 1),
        )
    )
    lanes = {name: rest for name, *rest in spans(trace.work, "stream") if name[0] in "xyzo"}
    assert lanes == {
        **{"x": [20, 31, 1], "y-start": [21, 40.999, 2], "z": [41, 60, 1], "orphan": [60, 70, 0], "open": [70, 71, 0]},
        **{"x_done": [31, 31, 0], "y-done": [40.999, 40.999, 0], "z_done": [60, 60, 0]},
    }
    assert sources(trace) == {
        **{"x": ["a"], "y-start": ["a"], "z": ["y-done"]},
        **{"x_done": ["x"], "y-done": ["y-start"], "z_done": ["z"], "c_done": ["c"]},
    }
    kinds = [comm.kind for compiled in trace.work.compiled for comm in compiled.comms]
    assert kinds == ["all_reduce", "all_gather", "all_reduce", "unknown", "all_reduce"]
    assert {key: count for key, count in notes.items() if key.startswith("async")} == dict.fromkeys(
        ("async_upper_bound", "async_unpaired", "async_unfinished"), 1
    )


def test_the_program_tells_what_the_text_of_a_tpus_instruction_hides(read):
    main = [("x parameter", (BF16, 4))] + [
        (f"{name} {opcode} x", ONE, (CALLS, called))
        for name, opcode, called in (("wrapped", "async-start", 2), ("sliced", "fusion", 2), ("both", "fusion", 3))
    ]
    reduction = [("p parameter", (BF16, 4)), ("sum all-reduce p", ONE, (49, listed((0,))))]
    product = [("q parameter", (BF16, 4)), ("dot dot q q", ONE, (DOT, fields((1, 0)))), ("all all-gather dot", ONE)]
    ops = op("wrapped async-start", 10, 5), op("sliced fusion", 20, 5, hlo_category="all-reduce-scatter")
    trace, notes = read(tpu(*ops, op("both fusion", 30, 5), op("out send", 40, 5)), program(main, reduction, product))
    assert [([(comm.kind, comm.bytes) for comm in one.comms], one.dtype) for one in trace.work.compiled] == [
        ([("all_reduce", 8)], ""),
        ([("reduce_scatter", 8)], ""),
        ([], "bfloat16"),
        ([], ""),
    ]
    assert (notes["fused_collectives"], notes["hlo_transfers"]) == (1, 1)


def kernel(name, instruction, start, dur, correlation, **stats):
    stats = stats or {"kernel_details": "grid:3,2,1"}
    module = {"hlo_module": "jit_f", "program_id": 1, "hlo_op": instruction} if instruction else {}
    return event(name, start, dur, correlation_id=correlation, **module, **stats)


GPU_PROGRAM = program(
    [
        ("x parameter", (F32, 10, 10)),
        ("mm custom-call x x", (F32, 10, 10), GEMM, (CONFIG, '"lhs_contracting_dimensions":["1"]')),
        ("fusion.1 negate mm", (F32, 10, 10)),
        ("sum all-reduce x", (F32, 10, 10)),
        ("graph call", ONE),
    ]
)


def test_an_instructions_kernels_share_its_cost_and_one_of_a_graph_is_known_by_its_name(read):
    work = [kernel("gemm", "mm", 10, 30, 1), kernel("gemm", "mm", 40, 10, 2), kernel("fusion_1", "graph", 50, 10, 3)]
    work += [kernel("fusion_1", "graph", 60, 10, 4), kernel("stranger", "gone", 70, 10, 5)]
    work += [
        kernel("in", "", 80, 5, 6, memcpy_details="kind:1 size:64"),
        kernel("zero", "", 90, 5, 7, memset_details="?"),
    ]
    trace, notes = read(plane("/device:GPU:0", {"Stream #3": work, "XLA Ops": work[:2]}), GPU_PROGRAM)
    costs = [(1499, 899), (501, 301), (100, 800), (100, 800), (0, 0), (0, 0), (0, 0)]  # three to one, rounded down
    assert [(one.flops, one.bytes) for one in trace.work.compiled] == costs
    assert [one.after for one in trace.work.compiled] == [(), (), (1,), (1,), (), (), ()]
    assert [row[3:] for row in spans(trace.work, "kind", "bytes", "stream")[4:]] == [
        (KERNEL, 0, 3),
        (COPY, 64, 3),
        (MEMSET, 0, 3),
    ]
    assert [trace.work.grids.distinct[code] for code in trace.work.grid[4:]] == [(3, 2, 1), (), ()]
    assert (notes["other_lines"], notes["instruction_unrecorded"]) == (2, 1)


def test_a_librarys_kernel_carries_a_collective_and_one_without_sources_follows_the_run_before(read):
    first = [kernel("gemm", "mm", 10, 30, 1), kernel("gemm again", "mm", 40, 5, 2), kernel("second", "mm", 210, 30, 6)]
    first.insert(2, kernel("neg", "fusion.1", 50, 10, 5))
    side = [kernel("pack", "sum", 20, 50, 3), kernel("ncclKernel", "sum", 70, 5, 4)]
    later = [kernel("brief", "sum", 220, 5, 7), kernel("long", "sum", 225, 9, 8)]
    trace, _ = read(plane("/device:GPU:0", {"Stream #1": first, "Stream #2": side, "Stream #3": later}), GPU_PROGRAM)
    assert [trace.work.name_of(row) for row, one in enumerate(trace.work.compiled) if one.comms] == [
        "ncclKernel",
        "long",
    ]
    assert sources(trace) == {"neg": ["gemm again"], "brief": ["ncclKernel"]}


def thunk(name, start, dur, device=0, run=1, **more):
    return event(
        name, start, dur, hlo_op=name, hlo_module="jit_f", program_id=1, run_id=run, device_ordinal=device, **more
    )


def ended(name, start, dur, **more):
    return [thunk(name, start, dur, **more), event(f"end: {name}", start + dur - 1, 0.5)]


def test_a_cpus_thunks_get_the_first_free_lane_and_a_rendezvous_tells_a_collective(read):
    meeting = event("Rendezvous", 32, 2, name="all reduce RendezvousKey{global_devices=[0, 1]}")
    loop = [thunk("loop", 10, 40), *ended("a", 12, 8), thunk("sum", 30, 10), meeting]
    loop += [event("end: sum", 39, 0.5), event("end: loop", 49, 0.5)]
    pool = [*ended("b", 15, 15), *ended("c", 60, 5, device=1)]
    threads = plane("/host:CPU", {"one": loop, "two": pool})
    trace, notes = read(threads)
    assert spans(trace.work, "stream") == [("a", 12, 20, 0), ("b", 15, 30, 1), ("sum", 30, 40, 0)]
    assert [comm.kind for comm in trace.work.compiled[2].comms] == ["all_reduce"]
    assert [group["ranks"] for group in trace.header["distributedInfo"]["pg_config"]] == [[0, 1]]
    assert (notes["control_flow"], spans(read(threads, rank=1)[0].work)) == (1, [("c", 60, 65)])


def test_a_thunk_that_hands_its_work_to_the_pool_lasts_until_its_successors_begin_or_read_it(read):
    callers = [thunk(name, start, 2) for name, start in (("a", 10), ("b", 20), ("c", 30), ("d", 40))]
    pool = [
        event("end: a", 5, 0),
        event("ThunkExecutor::Execute", 100, 20),
        *ended("next", 105, 5),
        event("end: a", 120, 0),
    ]
    pool += [event("end: b", 130, 0), *ended("reader", 140, 5), event("end: c", 150, 0), event("end: d", 41, 0)]
    names = [(f"{name} negate", ONE) for name in ("a", "b", "c", "d", "next")]
    trace, _ = read(plane("/host:CPU", {"one": callers, "two": pool}), program([*names, ("reader add b c", ONE)]))
    assert spans(trace.work)[:4] == [("a", 10, 100), ("b", 20, 130), ("c", 30, 140), ("d", 40, 42)]


def call(start, dur, name="f"):
    return event(f"PjitFunction({name})", start, dur)


def host_of(read, thread, *runs):
    ops = [op("a add", start, dur) for start, dur, *_ in runs]
    trace, notes = read(
        tpu(*ops, runs=runs), plane("/host:CPU", {"python": thread, "other": [event("idle", 0, 1)] * 3})
    )
    return trace, notes


def test_each_run_is_launched_by_the_last_call_of_its_function_and_the_longest_program_makes_the_steps(read):
    thread = [
        call(10, 10),
        call(30, 10, "g"),
        call(50, 10),
        call(70, 100),
        event("inner", 75, 5),
        event("$a.py:1 x", 0, 5),
    ]
    trace, notes = host_of(read, thread, (100, 20), (120, 30, "g"), (150, 20))
    assert spans(trace.calls, "order") == [
        ("[launch program]", 19.999, 19.999, 1),
        ("[launch program]", 39.999, 39.999, 2),
        ("[launch program]", 150, 150, 3),
    ]
    assert trace.work.correlation.tolist() == [1, 2, 3]
    assert spans(trace.operators)[:3] == [
        ("ProfilerStep#0", 10, 50),
        ("ProfilerStep#1", 50, 70),
        ("ProfilerStep#2", 70, 170.001),
    ]
    assert notes == {
        "launches_by_order": 3,
        "steps_from_runs": None,
        "other_threads": 3,
        "python_frames": 1,
        "within_calls": 1,
    }


def test_without_calls_all_runs_are_queued_just_before_the_first(read):
    trace, _ = host_of(read, [event("train", 0, 500, step_num=4)], (100, 20), (150, 20))
    assert [start for _, start, _ in spans(trace.calls)] == [99.996, 99.998]
    assert spans(trace.operators) == [("ProfilerStep#0", 99.996, 99.998), ("ProfilerStep#1", 99.998, 99.999)]


@pytest.mark.parametrize(("numbers", "steps"), [((0, 5), (0, 5)), ((5, 5), (0, 1)), ((7, 6), (0, 1))])
def test_the_most_frequent_annotation_gives_the_steps_and_their_numbers_must_grow(read, numbers, steps):
    thread = [
        event("eval", 0, 5, step_num=9),
        *(event("train", 10 + 50 * at, 50, step_num=n) for at, n in enumerate(numbers)),
    ]
    trace, notes = host_of(read, [*thread, call(20, 5)], (100, 20))
    assert spans(trace.operators)[:3] == [
        (f"ProfilerStep#{steps[0]}", 10, 60),
        (f"ProfilerStep#{steps[1]}", 60, 110),
        ("eval", 0, 5),
    ]
    assert ("steps_renumbered" in notes) == (numbers != steps)


@pytest.mark.parametrize(
    ("thread", "runs", "waits"),
    [
        ([call(10, 10), event("next", 1420, 5)], [(20, 1000)], [(20.001, 1020)]),
        ([call(10, 10), event("next", 1421, 5)], [(20, 1000)], []),
        ([call(10, 10), event("next", 520, 5)], [(20, 500)], [(20.001, 519.999)]),
        ([call(10, 10), event("next", 520, 5)], [(20, 499)], []),
        ([call(10, 10), event("next", 900, 5)], [(20, 1000)], []),
        ([call(10, 10), event("$api.py:1 device_get", 30, 1000)], [(20, 1000)], [(30, 1030)]),
        ([call(10, 1020)], [(20, 1000)], []),
        # The third call is blocked while two runs are queued.
        ([call(10, 5), call(20, 5), call(30, 600)], [(20, 5000), (5020, 10), (5030, 10)], [(30.001, 629.999)]),
        ([call(10, 5), call(30, 600)], [(20, 5000), (5020, 10)], []),
        ([call(10, 5), call(20, 5), call(630, 5)], [(20, 5000), (5020, 10), (5030, 10)], []),
    ],
)
def test_a_silent_host_waits_if_it_wakes_with_an_earlier_run_or_its_queue_is_full(read, thread, runs, waits):
    trace, _ = host_of(read, thread, *runs)
    assert [(start, end) for name, start, end in spans(trace.calls) if name.startswith("[wait")] == waits


def test_a_caller_that_runs_its_program_itself_waits_for_it_and_the_run_id_names_the_call(read):
    thread = [call(10, 50), event("Execute", 11, 1, run_id=7), call(100, 50), event("Execute", 101, 1, run_id=8)]
    thread += ended("b", 110, 10, run=8)
    trace, notes = read(
        plane("/host:CPU", {"python": thread, "pool": ended("a", 105, 2, run=7) + ended("c", 300, 2, run=9)})
    )
    assert spans(trace.calls) == [
        ("[launch program]", 59.999, 59.999),
        ("[launch program]", 110, 110),
        ("[wait for results]", 110.001, 120),
    ]
    assert "launches_by_order" not in notes


WORK = op("a add", 10, 5)


def during(start_s, stop_s):
    return plane("Task Environment", profile_start_time=start_s * 10**9, profile_stop_time=stop_s * 10**9)


def places(found):
    return [(source.path.name[0], source.rank, source.world_size) for source in found[0]], found[1]


def test_devices_without_ids_are_numbered_by_host_name_or_by_the_files_names(tmp_path):
    a, b = (
        write_space(tmp_path / f"{name}.xplane.pb", tpu(WORK), tpu(WORK, core=1), tpu(core=2), host=host)
        for name, host in (("a", "node10"), ("b", "node2"))
    )
    notes = {"idle_devices": 2, "rank_from_order": None}
    assert places(ranks_in(a, b, named={a: 0})) == ([("b", 0, 4), ("b", 1, 4), ("a", 2, 4), ("a", 3, 4)], notes)
    assert places(ranks_in(b, a, named={a: 0, b: 1})) == ([("a", 0, 4), ("a", 1, 4), ("b", 2, 4), ("b", 3, 4)], notes)
    assert places(ranks_in(a)) == ([("a", 0, 2), ("a", 1, 2)], {"idle_devices": 1})


def test_the_job_is_as_large_as_its_collectives_or_its_programs_say(tmp_path):
    permute = event("%p = f32[1] collective-permute(f32[1] %a), source_target_pairs={{0,2}}", 10, 5)
    reduction = program([("sum all-reduce", ONE, (49, listed((0, 4))))])
    cases = [
        ([tpu(permute, core=1)], 3),
        ([tpu(WORK, core=1), reduction], 5),
        ([tpu(WORK, core=1), program(partitions=((0, 6),))], 7),
    ]
    for listed_planes, world in cases:
        path = write_space(tmp_path / "a.xplane.pb", *listed_planes, plane("/device:CUSTOM:1", {"x": [WORK] * 2}))
        assert places(ranks_in(path)) == ([("a", 1, world)], {"other_planes": 2, "rank_from_order": None})


def test_the_sparse_ids_of_several_processes_cpus_become_ranks(tmp_path):
    thread = ended("a", 10, 5, global_device_id=2048)
    path = write_space(
        tmp_path / "a.xplane.pb", plane("/host:CPU", {"pool": thread}), program(partitions=((0, 2048, 4096),))
    )
    found = ranks_in(path)
    assert (places(found), found[0][0].part.device_ids) == (([("a", 1, 3)], {}), (0, 2048, 4096))


def test_only_the_latest_run_is_kept_and_two_profiles_of_one_time_are_refused(tmp_path):
    def profile(name, host, start_s, stop_s):
        return write_space(tmp_path / name / f"{name}.xplane.pb", tpu(WORK), during(start_s, stop_s), host=host)

    paths = (
        profile("a", "one", 900, 999),
        profile("b", "one", 1000, 1010),
        profile("c", "two", 900, 941),
        profile("d", "x", 900, 940),
    )
    assert places(ranks_in(*paths)) == ([("b", 0, 2), ("c", 1, 2)], {"other_runs": 2, "rank_from_order": None})
    assert read_file(paths[0])[0].origin // 10**9 == 900
    with pytest.raises(ChakraError, match=r"b.xplane.pb and .*e.xplane.pb are of one host"):
        ranks_in(paths[1], profile("e", "one", 1000, 1010))
    dated = [
        write_space(tmp_path / f"2025_01_01_10_0{minute}_00" / f"{minute}.xplane.pb", tpu(WORK)) for minute in (1, 2)
    ]
    assert places(ranks_in(*dated)) == ([("2", 0, 1)], {"other_runs": 1})


def chrome_copy(path):
    def named(pid, tid, what, name):
        return {"ph": "M", "pid": pid, "tid": tid, "name": f"{what}_name", "args": {"name": name}}

    text = "%a = f32[1] add(f32[1] %x)"
    arguments = {"hlo_category": "add", "long_name": text, "flops": "7", "bytes_accessed": "9"}
    events = [
        named(1, 0, "process", "/device:TPU:0"),
        named(1, 5, "thread", "XLA Ops"),
        named(2, 0, "process", "other"),
    ]
    events += [
        {"ph": "X", "pid": pid, "tid": 5, "name": "a", "ts": start, "dur": dur, "args": arguments}
        for pid, start, dur in ((1, 20.5, 0), (1, 0, 2.25), (2, 5, 1), (1, 30, -1), (1, -4, 9))
    ]
    path.write_text(json.dumps({"traceEvents": events}))
    return path


@pytest.mark.parametrize(("limit", "is_cut"), [(5, True), (6, False)])
def test_a_copy_in_chromes_format_is_read_but_gives_way_to_the_protobuf(tmp_path, monkeypatch, limit, is_cut):
    monkeypatch.setattr(planes, "JSON_EVENT_LIMIT", limit)
    copy = chrome_copy(tmp_path / "a.trace.json")
    trace, notes = read_file(copy)
    assert spans(trace.work) == [("a", 0, 2.25), ("a", 20.5, 20.5)]
    assert (trace.work.compiled[0].flops, trace.work.compiled[0].bytes, "json_event_limit" in notes) == (7, 9, is_cut)
    assert sorted(filter(None, notes.values())) == [2]  # the two with no time
    perfetto = chrome_copy(tmp_path / "perfetto_trace.json")
    sources, notes = ranks_in(copy, perfetto, write_space(tmp_path / "a.xplane.pb", tpu(WORK)))
    assert ([source.path.name for source in sources], notes) == (["a.xplane.pb"], {"profile_copies": 2})
    assert len(ranks_in(perfetto)[0]) == 1


def test_a_plane_may_begin_with_its_id_and_a_large_one_that_is_not_wanted_is_skipped(read):
    unwanted = plane("other", note="x" * 9_000_000)
    trace, _ = read(unwanted, fields((1, 300)) + tpu(op("a add", 10, 5)), unwanted)
    assert spans(trace.work) == [("a", 10, 15)]
