"""What `capture` asks of PyTorch's profiler at each step, with a stand-in for PyTorch and a clock set by hand."""

import contextlib
import gc
import json
import sys
import warnings
from pathlib import Path
from types import SimpleNamespace as Namespace

import pytest

from chakra_tools import ChakraError
from chakra_tools.convert import capture as module
from chakra_tools.convert.capture import GarbageCollections, Stopwatch, capture, groups_noted


class Clock:
    now = 1000

    def time_ns(self):
        return self.now

    perf_counter_ns = time_ns


@pytest.fixture
def clock(monkeypatch):
    monkeypatch.setattr(module, "time", Clock())
    return module.time


class Profile:
    use_device = "cuda"

    def __init__(self, torch, schedule=None, on_trace_ready=None, execution_trace_observer=None, **options):
        assert options.pop("record_shapes")
        assert all(config == {"enable_cuda_sync_events": True} for config in options.values())
        self.torch, self.schedule, self.on_trace_ready = torch, schedule, on_trace_ready
        self.execution_trace_observer = execution_trace_observer
        self.number, self.metadata = 0, {}

    def __enter__(self):
        self.torch.profile = self
        self.torch.actions.append(self.schedule(0))

    def step(self):
        if self.torch.actions[-1] == "save":
            self.on_trace_ready(self)
        self.number += 1
        self.torch.actions.append(self.schedule(self.number))

    def __exit__(self, *_):
        if self.torch.actions[-1] in ("record", "save"):
            self.on_trace_ready(self)

    def add_metadata_json(self, key, text):
        self.torch.log("metadata")
        self.metadata[key] = json.loads(text)

    def export_chrome_trace(self, path):
        Path(path).write_text(json.dumps(self.metadata))

    def __getattr__(self, name):
        return lambda: self.torch.log(name + " with the observer" * bool(self.execution_trace_observer))


class Torch:
    """It lists what it is asked, each with the number of the step."""

    __version__ = 2, 3

    def __init__(self):
        self.actions, self.asked = [], []
        self.has_gpu = self.is_stopped = False
        observer = Namespace(
            register_callback=lambda path: Path(path).touch(),
            start=lambda: self.log("observe"),
            unregister_callback=lambda: self.log("stop observing"),
        )
        self.profiler = Namespace(
            profile=lambda **options: Profile(self, **options),
            ExecutionTraceObserver=lambda: observer,
            ProfilerAction=Namespace(NONE="none", WARMUP="warm", RECORD="record", RECORD_AND_SAVE="save"),
        )
        self._C = Namespace(_profiler=Namespace(_ExperimentalConfig=dict))
        self.autograd = Namespace(_is_kineto_stopped=lambda: self.is_stopped)
        self.distributed = Namespace(is_available=lambda: True, is_initialized=lambda: False, get_rank=lambda: 5)
        self.cuda = Namespace(
            is_initialized=lambda: self.has_gpu,
            synchronize=lambda: self.log("synchronize"),
            CUDAGraph=Namespace(capture_begin=lambda: None, capture_end=lambda: None),
        )

    def log(self, what):
        self.asked.append((len(self.actions) - 1, what))

    def steps_of(self, what):
        return [step for step, asked in self.asked if asked == what]


@pytest.fixture
def torch(monkeypatch):
    monkeypatch.delenv("RANK", raising=False)
    monkeypatch.setitem(sys.modules, "torch", Torch())
    return sys.modules["torch"]


@pytest.fixture
def loop(torch, clock, tmp_path):
    """A step is its nanoseconds, or a function. Return the trace's metadata, and the warnings."""

    def run(*times, **options):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            with capture(tmp_path, **options) as recorder:
                for step in times:
                    length = step if isinstance(step, int) else step() or 100
                    clock.now += length
                    recorder.step()
        assert all(warning.filename == __file__ for warning in caught)
        path = Path(recorder.device_trace)
        metadata = json.loads(path.read_text()).get("chakra_tools_capture") if path.exists() else None
        return metadata, [str(warning.message) for warning in caught]

    return run


def files_in(folder):
    return sorted(path.name for path in folder.iterdir())


@pytest.mark.parametrize(
    ("options", "actions", "written_at"),
    [
        ({"skip": 3, "steps": 2}, "none none warm record save none none", 4),
        ({"steps": 1}, "save none none none none none none", 0),
        ({"skip": 1}, "warm record record record record record record", 6),
        ({"detail": "split", "steps": 1}, "warm save none none none none none", 1),
    ],
)
def test_the_last_skipped_step_warms_up_and_the_last_recorded_one_saves(loop, torch, options, actions, written_at):
    metadata, warned = loop(*[100] * 6, **options)
    assert (" ".join(torch.actions), warned) == (actions, [])
    assert torch.steps_of("metadata") == [written_at]
    assert (metadata["detail"], metadata["stopped_early"]) == (options.get("detail", "full"), False)


@pytest.mark.parametrize(
    ("detail", "files", "observed", "is_attached"),
    [
        ("full", ["device.0.json", "host.0.json"], [], True),
        ("split", ["device.0.json", "host.0.json"], [(2, "observe"), (2, "stop observing")], False),
        ("light", ["device.0.json"], [], False),
    ],
)
def test_the_detail_decides_which_step_the_execution_trace_is_of(
    torch, clock, tmp_path, detail, files, observed, is_attached
):
    with capture(tmp_path, skip=3, detail=detail) as recorder:
        for _ in range(5):
            clock.now += 100
            recorder.step()
        assert torch.asked == observed
    assert files_in(tmp_path) == files
    assert recorder.host_trace == (str(tmp_path / "host.0.json") if len(files) > 1 else None)
    assert bool(torch.profile.execution_trace_observer) == is_attached


def test_files_are_named_for_the_given_rank_or_else_pytorch_s_or_else_the_environment_s(
    loop, torch, tmp_path, monkeypatch
):
    for stale in ("capture.3.0.json", "host.3.json"):
        (tmp_path / stale).touch()
    monkeypatch.setenv("RANK", "3")
    monkeypatch.setattr(module, "groups_noted", lambda _: contextlib.nullcontext())
    loop(100, detail="light")
    torch.distributed.is_initialized = lambda: True
    loop(100, detail="light")
    loop(100, detail="light", rank=0)
    assert files_in(tmp_path) == ["device.0.json", "device.3.json", "device.5.json"]


@pytest.mark.parametrize(("skip", "is_distributed", "steps"), [(0, True, [0]), (3, True, [2]), (3, False, [])])
def test_groups_are_noted_from_the_warm_up_on(loop, torch, monkeypatch, skip, is_distributed, steps):
    monkeypatch.setattr(module, "groups_noted", lambda _: contextlib.nullcontext(torch.log("groups")))
    torch.distributed.is_initialized = lambda: is_distributed
    loop(*[100] * 6, skip=skip)
    assert torch.steps_of("groups") == steps


@pytest.mark.parametrize(
    ("has_gpu", "expected", "waits"), [(False, 30, []), (True, (10 + 20 + 30 + 40 + 200) // 5, [2, 6])]
)
def test_the_unprofiled_step_leaves_out_the_first_quarter_and_the_warm_up(loop, torch, has_gpu, expected, waits):
    torch.has_gpu = has_gpu
    metadata, _ = loop(900, 900, 10, 200, 30, 40, 20, 900, 30, skip=8, steps=1)
    assert (metadata["unprofiled_step_ns"], torch.steps_of("synchronize")) == (expected, waits)


def test_the_median_of_an_even_number_of_steps_lies_between_the_middle_two():
    watch = Stopwatch(0, lambda: False)
    assert [watch.typical(times) for times in ([5], [10, 30], [90, 10, 40, 20], [1, 2, 4, 8, 16, 32])] == [5, 20, 30, 6]


@pytest.mark.parametrize(
    ("profiled", "detail", "start"),
    [
        (120, "full", None),
        (121, "full", 'Profiling made the step 21% longer. Capture with detail="split", or take that out with'),
        (250, "light", "Profiling made the step 150% longer. Take that out with `chakra replay --without-profiler`."),
    ],
)
def test_a_profiler_that_adds_over_a_fifth_is_warned_of(loop, profiled, detail, start):
    _, warned = loop(900, 100, 900, profiled, 9000, 9000, skip=3, steps=1, detail=detail)
    assert [text[: len(start)] for text in warned] == ([start] if start else [])


def test_two_skipped_steps_give_no_unprofiled_step(loop):
    metadata, warned = loop(100, 100, 900, skip=2)
    assert (metadata["unprofiled_step_ns"], warned) == (None, [])


def test_a_block_that_ends_within_the_skipped_steps_leaves_no_file(loop, torch, tmp_path):
    assert loop(100, 100, skip=3) == (None, ["Nothing was recorded: the block ended within the 3 skipped steps."])
    assert (files_in(tmp_path), torch.steps_of("metadata")) == ([], [])


def test_a_profiler_that_stopped_early_is_warned_of(loop, torch):
    metadata, (warning,) = loop(100, lambda: setattr(torch, "is_stopped", True), steps=5)
    assert (metadata["stopped_early"], torch.steps_of("metadata")[0]) == (True, 1)
    assert warning.startswith("The profiler stopped early")


def graph_of(torch, nested=1):
    def capture_graph():
        for call in ("capture_begin", "capture_end"):
            for _ in range(nested):
                getattr(torch.cuda.CUDAGraph, call)()

    return capture_graph


def test_a_graph_captured_in_the_skipped_steps_has_a_profile_and_is_not_timed(loop, torch, tmp_path):
    graph = graph_of(torch)
    metadata, _ = loop(graph_of(torch, nested=2), 900, graph, 10, 30, 900, graph, graph, skip=6, steps=1)
    assert files_in(tmp_path) == ["capture.0.0.json", "capture.0.1.json", "device.0.json", "host.0.json"]
    assert torch.asked[:5] == [(0, "start"), (0, "stop"), (2, "start"), (2, "stop"), (6, "metadata")]
    assert metadata["unprofiled_step_ns"] == 20


def test_the_warm_up_makes_way_for_a_graph_s_profile_and_then_begins_again(loop, torch):
    loop(100, graph_of(torch), 100, skip=2, steps=1)
    in_warm_up = [what for step, what in torch.asked if step == 1]
    assert in_warm_up == ["start_trace", "stop_trace", "start", "stop", "prepare_trace with the observer"]


def collect(clock, length):
    (callback,) = [one for one in gc.callbacks if isinstance(getattr(one, "__self__", None), GarbageCollections)]
    callback("start", {})
    clock.now += length
    callback("stop", {})


def test_collections_of_half_a_millisecond_in_the_recorded_steps_are_stored(loop, clock):
    before = list(gc.callbacks)
    metadata, _ = loop(100, lambda: collect(clock, 499_999), lambda: collect(clock, 500_000), skip=1)
    assert metadata["garbage_collections"] == [[1000 + 100 + 499_999 + 100, 500_000]]
    assert gc.callbacks == before


def test_no_more_than_a_thousand_whole_collections_are_kept(clock):
    collections = GarbageCollections()
    clock.now = 10**9
    collections._on_collection("stop", {})
    collections.start()
    for _ in range(1001):
        collect(clock, 600_000)
    collections.stop()
    assert collections.spans == [(10**9 + 600_000 * number, 600_000) for number in range(1000)]


@pytest.mark.parametrize("options", [{"skip": -1}, {"steps": 0}])
def test_a_negative_skip_and_no_steps_are_refused(loop, options):
    with pytest.raises(ValueError, match="skip must be 0 or more"):
        loop(**options)


def test_an_old_pytorch_is_refused(loop, torch):
    torch.__version__ = 2, 2
    with pytest.raises(ChakraError, match=r"needs PyTorch 2\.3"):
        loop()


@pytest.fixture
def dispatcher():
    """PyTorch's dispatcher, with two operators of c10d, of which one takes a process group."""
    kernels, marks = {}, []

    class Library:
        def __init__(self, *_):
            self._destroy = kernels.clear

        def impl(self, name, kernel, key, with_keyset=False):
            kernels[name] = with_keyset and kernel

    operators = {"c10d::send": "tensors process_group", "c10d::check": "tensor", "other::send": "process_group"}
    schemas = [
        Namespace(name=name, arguments=[Namespace(name=word) for word in words.split()])
        for name, words in operators.items()
    ]
    return Namespace(
        kernels=kernels,
        marks=marks,
        library=Namespace(Library=Library),
        ops=Namespace(c10d=Namespace(send=Namespace(default=Namespace(redispatch=lambda *args: args)))),
        profiler=Namespace(record_function=lambda name: contextlib.nullcontext(marks.append(name))),
        distributed=Namespace(
            distributed_c10d=Namespace(_world=Namespace(pg_map=["cuda:nccl", "cpu:gloo"])),
            get_backend_config=str,
            ProcessGroup=Namespace(unbox=lambda name: Namespace(group_name=name)),
        ),
        _C=Namespace(
            _jit_get_all_schemas=lambda: schemas,
            _dispatch_keyset_full_after=lambda _: {"cpu", "cuda"},
            DispatchKey=Namespace(BackendSelect="select", CPU="cpu"),
        ),
    )


class Keys(set):
    has = set.__contains__


def test_each_call_on_the_cpu_is_marked_with_its_group_and_passed_on(dispatcher):
    with groups_noted(dispatcher):
        assert list(dispatcher.kernels) == ["send"]
        for device, group in (("cpu", "7"), ("cuda", "8")):
            assert dispatcher.kernels["send"](Keys({"select", device}), "data", group) == ({device}, "data", group)
    assert (dispatcher.marks, dispatcher.kernels) == (["chakra_tools.group:7"], {})


def test_nothing_is_marked_without_gloo_or_before_pytorch_can(dispatcher):
    dispatcher.library.Library.impl = lambda name, kernel, key: None
    with pytest.warns(UserWarning, match=r"Before PyTorch 2\.4"), groups_noted(dispatcher):
        assert not dispatcher.kernels
    dispatcher.distributed.distributed_c10d._world.pg_map.pop()
    with warnings.catch_warnings(record=True) as caught, groups_noted(dispatcher):
        assert not dispatcher.kernels
    assert not caught
