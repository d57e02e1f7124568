"""Which files of a folder belong to which rank, and what a conversion reports of them."""

import gzip
import os
from pathlib import Path

import pytest
from helpers import Trace
from tables import OPTIONS, counts, json_file

from chakra_tools import ChakraError, convert_job
from chakra_tools.convert import background, cached_jobs
from chakra_tools.convert.job import runners
from chakra_tools.convert.job.discovery import discover
from chakra_tools.convert.job.worker import Task
from chakra_tools.convert.read.capture_files import capture_files_for, captures_of_rank, is_capture_file
from chakra_tools.convert.read.identity import Identity
from chakra_tools.convert.read.profilers import one_rank_each, ranks_from_names, sure_ranks_from_names
from chakra_tools.notes import Notes

ENGINE_STEP, CAPTURE, REPLAY = "step[DECODE bs=1]", "cudaStreamBeginCapture", "cudaGraphLaunch"


class Folder:
    def __init__(self, path):
        self.path = path

    def device(self, name, *marks, rank=None, pid=7, has_kernel=True):
        """A mark is an event's name, or the number of a ProfilerStep."""
        names = [f"ProfilerStep#{mark}" if isinstance(mark, int) else mark for mark in ("aten::mm", *marks)]
        events = [{"ph": "X", "cat": "cpu_op", "name": name, "pid": pid} for name in names]
        events += [{"ph": "X", "cat": "kernel", "pid": 0}] * has_kernel
        header = {} if rank is None else {"distributedInfo": {"rank": rank}}
        return json_file(self.path / name, header | {"traceEvents": events})

    def host(self, name, *steps, pid=7):
        nodes = [{"id": 1, "ctrl_deps": 1}, *({"name": f"ProfilerStep#{step}"} for step in steps)]
        return json_file(self.path / name, {"schema": "1", "pid": pid, "nodes": nodes})

    def pairs(self, step=None):
        self.notes = Notes()
        self.found = discover([self.path], step, OPTIONS, self.notes, {})
        return {
            rank: " ".join(str(path.relative_to(self.path)) for path in pair if path)
            for rank, pair in self.found.pairs.items()
        }


@pytest.fixture
def folder(tmp_path):
    return Folder(tmp_path / "traces")


@pytest.mark.parametrize(
    ("names", "ranks", "is_sure"),
    [
        (["rank3/a_rank-5.json", "rank4/a.json"], [5, 4], True),
        (["rank9/x/t1.json", "rank8/x/t0.json"], [1, 0], True),
        (["a_1_999.json", "a_2_500.json"], [1, 2], False),
        (["a_0.json", "a_1024.json"], [0, 1024], False),
        (["a_0.json", "a_1025.json"], [None, None], False),
        (["rank2_7000.json", "a_8000.json"], [2, None], False),
        (["a_5.json"], [None], False),
        ([f"a_{number}.json" for number in (*range(19), 64 * 20)], [*range(19), 1280], False),
        ([f"a_{number}.json" for number in (*range(19), 64 * 20 + 1)], [None] * 20, False),
    ],
)
def test_a_rank_in_a_name_follows_the_word_or_is_the_smallest_number_that_differs(names, ranks, is_sure):
    paths = list(map(Path, names))
    assert [ranks_from_names(paths).get(path) for path in paths] == ranks
    assert sure_ranks_from_names(paths) == (dict(zip(paths, ranks, strict=True)) if is_sure else {})


@pytest.mark.parametrize(
    ("processes", "named", "ranks", "is_guess"),
    [
        ({"a": (2,), "b": (1,)}, {"a": 4, "b": 6}, {"a": 4, "b": 6}, False),
        ({"a": (2,), "b": (1,)}, {"a": 4}, {"a": 1, "b": 0}, True),
        ({"a": (2,)}, {}, {"a": 0}, False),
    ],
)
def test_files_that_record_no_rank_are_numbered_unless_all_are_named(processes, named, ranks, is_guess):
    notes = Notes()
    assert {source.path: source.rank for source in one_rank_each("paddle", processes, named, notes)} == ranks
    assert bool(counts(notes)) == is_guess


def test_a_lone_trace_is_rank_zero_and_takes_the_only_execution_trace(folder):
    folder.device("a"), folder.host("b", pid=8)
    assert (folder.pairs(), counts(folder.notes)) == ({0: "a b"}, {})


def test_a_trace_without_a_rank_takes_that_in_its_execution_trace_s_name(folder):
    folder.device("a"), folder.device("b", pid=8), folder.device("c", pid=9)
    folder.host("rank3"), folder.host("rank5", pid=8)
    assert (folder.pairs(), counts(folder.notes)) == ({3: "a rank3", 5: "b rank5"}, {"rank_from_name": 3})
    (problem,) = folder.found.problems
    assert problem.startswith(f"Cannot tell the rank of {folder.path / 'c'}")


def test_the_process_id_outranks_a_name(folder):
    folder.device("a", rank=0), folder.device("b", rank=1, pid=8), folder.host("rank5"), folder.host("rank0", pid=8)
    assert folder.pairs() == {0: "a rank5", 1: "b rank0"}


def test_where_process_ids_repeat_the_folder_decides_and_then_the_name(folder):
    folder.device("x/a", rank=0), folder.device("y/a", rank=1), folder.host("x/rank1"), folder.host("y/rank0")
    assert folder.pairs() == {0: "x/a x/rank1", 1: "y/a y/rank0"}
    folder.host("x/rank2")
    assert folder.pairs() == {0: "x/a y/rank0", 1: "y/a x/rank1"}
    assert list(folder.found.failures) == [2]


def test_an_execution_trace_of_no_process_is_a_problem_among_several_ranks(folder):
    folder.device("a", rank=0), folder.device("b", rank=1, pid=8), folder.host("c", pid=9)
    assert folder.pairs() == {0: "a", 1: "b"}
    assert folder.found.problems == [f"Cannot tell which Kineto trace belongs to {folder.path / 'c'} (process 9)."]


def test_two_execution_traces_of_one_rank_suggest_a_merged_trace_and_two_kineto_traces_do_not(folder):
    merged = folder.device("a", rank=0)
    folder.host("b"), folder.host("c"), folder.device("d", rank=1, pid=8), folder.device("e", rank=1, pid=9)
    assert (folder.pairs(), folder.found.merged) == ({}, [merged])
    assert [text.split(":")[0] for text in folder.found.failures.values()] == [
        "It has 2 execution traces",
        "It has 2 Kineto traces",
    ]


@pytest.mark.parametrize(
    ("step", "pairs"),
    [(None, {0: "b hb", 1: "e hz", 2: "f"}), (1, {0: "a ha", 1: "d hz", 2: "f"}), (9, {0: "c hc", 1: "e hz", 2: "f"})],
)
def test_the_cycle_that_most_ranks_have_is_taken_with_its_execution_trace(folder, step, pairs):
    for name, steps in {"a": (1, 2), "b": (5, 6), "c": (9,)}.items():
        folder.device(name, *steps, rank=0), folder.host(f"h{name}", *steps)
    folder.device("d", 1, 2, rank=1, pid=8), folder.device("e", 5, 6, rank=1, pid=8), folder.host("hz", 20, pid=8)
    folder.device("f", rank=2, pid=9)
    assert (folder.pairs(step), counts(folder.notes)) == (pairs, {"other_cycles": None})
    with pytest.raises(ChakraError, match="No trace has step 3"):
        folder.pairs(3)


@pytest.mark.parametrize(("second", "pid"), [((1, 2), 7), ((), 7), ((5,), 8)])
def test_files_of_the_same_steps_of_none_or_of_two_processes_are_no_cycles(folder, second, pid):
    folder.device("a", 1, rank=0), folder.device("b", *second, rank=0, pid=pid), folder.device("c", 1, rank=1, pid=9)
    assert (folder.pairs(), list(folder.found.failures), counts(folder.notes)) == ({1: "c"}, [0], {})


@pytest.mark.parametrize(
    ("calls", "expected"),
    [([], False), ([CAPTURE], True), ([CAPTURE, REPLAY], True), ([CAPTURE, REPLAY, REPLAY], False), ([REPLAY], False)],
)
def test_a_capture_file_replays_each_graph_at_most_once(folder, calls, expected):
    assert is_capture_file(folder.device("a", *calls), OPTIONS) == expected


def test_a_rank_gets_its_own_captures_or_else_the_lowest_rank_s():
    captures = {"a": Identity(False, 7, 2), "b": Identity(False, 8, 1), "c": Identity(False, 9, 1)}
    assert [captures_of_rank(rank, 7, captures) for rank in (2, 1, 5)] == [["a"], ["b", "c"], ["b", "c"]]
    captures["d"] = Identity(False, 7)
    assert [captures_of_rank(2, pid, captures) for pid in (7, 6)] == [["a", "d"], ["a"]]
    assert captures_of_rank(5, 6, captures) == ["d"]


def test_a_folder_of_several_ranks_captures_needs_the_trace_s_rank(folder):
    captures = [folder.device(f"graphs/{rank}.json", CAPTURE, rank=rank) for rank in (0, 1)]
    trace, named = folder.device("graphs/trace.json", rank=1), [folder.path / "graphs", "given.json"]
    assert capture_files_for(trace, None, named, OPTIONS) == [Path("given.json"), captures[1]]
    assert capture_files_for(trace, 0, named, OPTIONS) == [Path("given.json"), captures[0]]
    with pytest.raises(ChakraError, match="captures of several ranks"):
        capture_files_for(folder.path, None, named, OPTIONS)
    captures[0].unlink()
    assert capture_files_for(folder.path, None, named[:1], OPTIONS) == [captures[1]]


def test_a_capture_is_set_aside_if_it_has_a_rival_or_is_so_named(folder):
    folder.device("a", rank=0), folder.device("c", CAPTURE, rank=1, pid=8)
    rival, named = folder.device("b", CAPTURE, 4, rank=0, pid=9), folder.device("captures/d", CAPTURE, rank=2)
    assert folder.pairs() == folder.pairs(3) == {0: "a", 1: "c"}
    assert (folder.found.captures, counts(folder.notes)) == ({0: [rival], 1: [rival]}, {"capture_files": 2})
    assert (folder.pairs(4), folder.found.captures) == ({1: "c"}, {1: [named]})


def test_traces_without_ranks_are_rivals_only_within_a_process(folder):
    folder.device("rank0", CAPTURE), folder.device("rank1", pid=8), folder.device("other", CAPTURE, pid=8)
    assert folder.pairs() == {0: "rank0", 1: "rank1"}


def test_captures_alone_are_the_traces(folder):
    folder.device("capture_a", CAPTURE, rank=0), folder.device("capture_b", CAPTURE, rank=1)
    assert folder.pairs() == {0: "capture_a", 1: "capture_b"}


@pytest.mark.parametrize(
    ("name", "marks", "options", "others_marks", "key"),
    [
        ("merged-17.trace.json", (), {"rank": 1}, (), "merged_copy"),
        ("merged-18.trace.json", (), {"rank": 1}, (), None),
        ("17.trace.json", (), {"rank": 1}, (), None),
        ("a.async_llm.json", (), {"has_kernel": False}, (), "api_server_trace"),
        ("a.async_llm.json", (), {}, (), None),
        ("a.async_llm.json", (), {"has_kernel": False, "rank": 1}, (), None),
        ("server.json", (), {"has_kernel": False}, (ENGINE_STEP,), "api_server_trace"),
        ("server.json", (), {"has_kernel": False}, (), None),
        ("server.json", (ENGINE_STEP,), {"has_kernel": False}, (ENGINE_STEP,), None),
    ],
)
def test_an_engine_s_merged_copy_and_its_api_server_are_left_out(folder, name, marks, options, others_marks, key):
    folder.device("17-TP-0.json", *others_marks, rank=0), folder.device(name, *marks, pid=8, **options)
    folder.pairs()
    assert [note.key for note in folder.notes if note.kind == "left out"] == ([key] if key else [])


def test_an_api_server_s_trace_alone_is_kept(folder):
    folder.device("a.async_llm.json", has_kernel=False)
    assert folder.pairs() == {0: "a.async_llm.json"}


def test_a_serving_rank_fails_with_fewer_profiles_than_others_or_with_an_execution_trace(folder):
    for rank, count in enumerate((3, 2, 3, 1)):
        for number in range(count):
            folder.device(f"{'abcd'[rank]}{number}", ENGINE_STEP, rank=rank, pid=10 + rank)
    folder.host("host", pid=12)
    assert (folder.pairs(), [path.name for path in folder.found.stages[0]]) == ({0: "a0"}, ["a1", "a2"])
    for rank, words in {1: "It has 2 of the 3", 2: "cannot be linked to 3", 3: "It has 1 of the 3"}.items():
        assert words in folder.found.failures[rank]


def test_only_files_that_look_like_traces_are_reported(folder):
    folder.device("t0.json", rank=0), folder.device(".hidden/t2.json", rank=2), folder.device("._t3.json", rank=3)
    for name in ("t1.json", "config.json", "log.txt"):
        (folder.path / name).write_text("text")
    for name in ("weights.pt", "more.zip"):
        (folder.path / name).write_bytes(b"PK\3\4")
    assert (folder.pairs(), counts(folder.notes)) == ({0: "t0.json"}, {"not_traces": 4, "packed_files": 1})
    named = [
        [Path(text.split()[0]).name for text in texts] for texts in (folder.found.problems, folder.found.passed_over)
    ]
    assert named == [["t1.json"], ["config.json", "more.zip"]]


def test_a_folder_without_traces_is_refused_with_five_reasons(folder):
    for number in range(7):
        json_file(folder.path / f"{number}.json", {})
    with pytest.raises(ChakraError, match="Found no trace") as caught:
        folder.pairs()
    assert str(caught.value).count("has neither") == 5


def converted(folder, *ranks, world=4, without_host=(), damaged=(), **options):
    for rank in (*ranks, *damaged):
        trace = Trace(folder / "traces", rank, world)
        _, host = (trace if rank in damaged else trace.op("aten::mm", 0, 100 + rank)).write()
        if rank in (*without_host, *damaged):
            host.unlink()
    return convert_job(folder / "traces", folder / "out" / "deep" / "job", jobs=1, **options)


def test_a_conversion_reports_each_rank_s_times_and_its_progress(tmp_path):
    seen = []
    result = converted(tmp_path, 0, 1, world=2, progress=lambda *state: seen.append(state))
    figures = [(rank.profiled_us, rank.simulated_us, rank.error, rank.reused) for rank in result.ranks]
    assert (figures, seen) == ([(100, 100, 0, False), (101, 101, 0, False)], [(0, 2), (1, 2), (2, 2)])
    assert result.ok and result.astra_sim_command and not [note for note in result.notes if note.kind == "warning"]
    assert not [path for path in (tmp_path / "out" / "deep").iterdir() if path.is_dir()]


@pytest.mark.parametrize(
    ("ranks", "options", "missing", "failed", "warnings"),
    [
        ((0,), {"world": 1}, [], [], []),
        ((2,), {}, [0, 1, 3], [], ["missing_ranks"]),
        ((0, 1, 2), {}, [3], [], ["missing_ranks"]),
        ((0, 1, 2), {"strict": True}, [3], [None], []),
        ((0, 2), {}, [1, 3], [None], []),
        ((0, 1), {"world": 2, "damaged": [3]}, [2], [3], ["missing_ranks"]),
        ((0, 1), {"world": 3, "without_host": [1]}, [2], [], ["missing_ranks", "no_execution_trace"]),
        ((0, 1), {"world": 3, "without_host": [0, 1]}, [2], [], ["missing_ranks"]),
    ],
)
def test_missing_ranks_fail_a_job_only_if_they_leave_a_hole(tmp_path, ranks, options, missing, failed, warnings):
    result = converted(tmp_path, *ranks, **options)
    assert (result.missing_ranks, [failure.rank for failure in result.failures]) == (missing, failed)
    assert [note.key for note in result.notes if note.kind == "warning"] == warnings
    assert result.astra_sim_command is None
    for note in result.notes:
        if note.key == "missing_ranks":
            assert note.text.startswith("no trace of ranks " if len(missing) > 1 else f"no trace of rank {missing[0]}")
        elif note.key == "no_execution_trace":
            assert note.text.startswith("ranks 1 have")


@pytest.mark.parametrize("jobs", [-1, 1.5, "2"])
def test_a_number_of_processes_is_whole_and_not_negative(tmp_path, jobs):
    with pytest.raises(ChakraError, match="a number of processes"):
        convert_job(tmp_path, tmp_path / "job", jobs=jobs)


def sparse_file(path, size, head=b""):
    path.write_bytes(head)
    os.truncate(path, size)
    return str(path)


def task_of(kineto, host=None):
    return Task(0, kineto, host, None, OPTIONS, "")


def test_a_packed_trace_counts_thirty_times_and_only_a_large_one_gets_several_cores(tmp_path, monkeypatch):
    packed = sparse_file(tmp_path / "a", 1 << 20, gzip.compress(b""))
    plain = sparse_file(tmp_path / "b", 2 << 20)
    assert background.unpacked_size(packed, None, tmp_path, plain) == 32 << 20
    monkeypatch.setattr(background.sys, "platform", "linux")
    monkeypatch.setattr(runners, "available_cores", lambda: 12)
    large, small = task_of(packed, plain), task_of(packed)
    cases = [(runners.Runner(), large, 3), (runners.Runner(6), large, 3), (runners.Runner(2), large, 3)]
    cases += [(runners.Runner(), small, 3), (runners.Runner(scheduler="a cluster"), large, 1)]
    assert [runner.sharing_cores(task, ranks).cores for runner, task, ranks in cases] == [4, 2, 1, 1, 1]


@pytest.mark.parametrize(
    ("cores", "tasks", "memory_mb", "jobs"), [(3, 9, 999, 3), (9, 2, 999, 2), (9, 9, 499, 4), (9, 9, 5, 1)]
)
def test_as_many_workers_run_as_there_are_cores_ranks_and_memory_for(
    tmp_path, monkeypatch, cores, tasks, memory_mb, jobs
):
    """The largest rank needs 2 x 20 + 60 MB."""
    monkeypatch.setattr(runners, "available_cores", lambda: cores)
    monkeypatch.setattr(runners, "available_memory", lambda: memory_mb * 10**6)
    large, small = (task_of(sparse_file(tmp_path / str(size), size)) for size in (20 * 10**6, 10))
    assert runners.default_jobs([large, *[small] * (tasks - 1)]) == jobs


@pytest.mark.parametrize(
    ("gigabytes", "kept"),
    [("0.000006", "abc"), ("0.000005999", "ab"), ("0.000004", "ab"), ("0.000003", "b"), ("0", "")],
)
def test_the_cache_drops_the_entries_that_were_used_longest_ago(tmp_path, monkeypatch, gigabytes, kept):
    monkeypatch.setenv("CHAKRA_CACHE_GB", gigabytes)
    monkeypatch.setattr(cached_jobs, "cache_folder", lambda: tmp_path)
    for name, used_at in {"a": 100, "b": 200, "c": None}.items():
        (tmp_path / "jobs" / name).mkdir(parents=True)
        for file in ("one", "two"):
            sparse_file(tmp_path / "jobs" / name / file, 1000)
        if used_at:
            os.utime(sparse_file(tmp_path / "jobs" / name / "in-use.lock", 0), (used_at, used_at))
    with cached_jobs.cached_prefix("traces") as prefix:
        pass
    assert {path.name for path in (tmp_path / "jobs").iterdir() if path.is_dir()} == {*kept, prefix.parent.name}
    assert (tmp_path / "jobs").stat().st_mode & 0o777 == 0o700


def test_a_cache_size_with_two_points_is_refused(monkeypatch):
    monkeypatch.setenv("CHAKRA_CACHE_GB", "1.2.3")
    with pytest.raises(ChakraError, match="a number of gigabytes"), cached_jobs.cached_prefix("traces"):
        pass


def test_opening_traces_names_the_rank_that_fails_and_the_files_that_were_passed_over(tmp_path):
    Trace(tmp_path / "traces", 0).op("aten::mm", 0, 100).write()
    json_file(tmp_path / "traces" / "config.json", {})
    job, _ = cached_jobs.open_job(tmp_path / "traces", None)
    (text,) = [note.text for note in job.notes if note.key == "passed_over"]
    assert text.endswith('has neither "traceEvents" nor "nodes".')
    Trace(tmp_path / "traces", 1).write()
    with pytest.raises(ChakraError, match="does not convert: rank 1: "):
        cached_jobs.open_job(tmp_path / "traces", None)
