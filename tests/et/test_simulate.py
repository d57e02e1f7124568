"""ASTRA-sim, there and back. A stand-in plays a given log; the real one runs too where it is on the PATH."""

import json
import re
import shutil
import sys

import pytest
from helpers import Trace, chakra, chakra_json, foreign_job, foreign_node, keys, loaded, tensor
from stepped import three_steps

from chakra_tools import ChakraError, Cluster, WhatIf, load, plan, simulate
from chakra_tools.et.astra.starter_files import PROGRAM
from chakra_tools.et.framing import messages
from chakra_tools.et.schema import message
from chakra_tools.et.wire import varint
from chakra_tools.hardware.collective_time import Network, Placement, collective_time

COLLECTIVE = 7
FIXED = {"tp": 1, "pp": 1, "virtual_stages": 1, "cp": 1, "ep": 1, "microbatch": 1, "recompute": "none"}


def log_lines(*nodes):
    """Each node is its rank, its id, its start and its end in microseconds."""
    lines = []
    for rank, node, start, end in nodes:
        for event, tick in (("issue", start), ("callback", end)):
            lines.append((tick, f"{event},sys->id={rank}, tick={tick * 1000}, node->id={node}, node->name=n\n"))
    return [line for _, line in sorted(lines, key=lambda pair: pair[0])]


@pytest.fixture
def job(tmp_path):
    """Rank 0 has two kernels of 100 side by side, and rank 1 has one. An all-reduce of 50 follows."""
    first = [foreign_node(1, us=100), foreign_node(2, us=100), foreign_node(3, COLLECTIVE, after=(1, 2), us=50)]
    second = [foreign_node(1, us=100), foreign_node(3, COLLECTIVE, after=(1,), us=50)]
    return foreign_job(tmp_path / "job", first, second)


# The kernels run one after the other, and the all-reduce takes 80 once both ranks are there.
RUN = (0, 1, 0, 100), (0, 2, 100, 200), (0, 3, 200, 280), (1, 1, 0, 100), (1, 3, 100, 280)


@pytest.fixture
def stand_in(tmp_path):
    def write(lines, finished=(0, 1), last_words=""):
        program = tmp_path / "astra"
        program.write_text(
            f"#!{sys.executable}\n"
            "import json, sys\n"
            "files = dict(flag.split('=', 1) for flag in sys.argv[1:])\n"
            "assert json.load(open(files['--system-configuration']))['trace-enabled'] == 1\n"
            f"open('whole.log', 'w').writelines({lines!r})\n"
            f"print(*(f'sys[{{rank}}] finished, 1 cycles' for rank in {finished!r}))\n"
            f"sys.exit({last_words!r} or 0)"
        )
        program.chmod(0o755)
        return program

    return write


def test_the_difference_is_split_by_its_causes(job, stand_in):
    result = simulate(job, astra_sim=stand_in(log_lines(*RUN)))
    assert (result.step_us, result.astra_sim_step_us) == (150, 280)
    assert [(cause.cause, cause.change_us) for cause in result.causes] == [("slots", 100), ("communication", 30)]
    assert result.causes[1].text == "calls of all_reduce among 2 ranks take 1.60 times as long"
    assert "default_cluster" in keys(result.notes) and "0.280 ms in ASTRA-sim" in repr(result)


def test_a_factor_that_goes_against_its_change_names_the_calls_that_make_it(stand_in, tmp_path):
    """The all-reduce beside the kernel of 1,000 falls from 900 to 500, and the one after it rises from 100 to 180."""
    nodes = [foreign_node(1, us=1000), foreign_node(2, COLLECTIVE, us=900), foreign_node(3, COLLECTIVE, (1, 2), us=100)]
    log = log_lines(*((rank, *node) for rank in (0, 1) for node in ((1, 0, 1000), (2, 0, 500), (3, 1000, 1180))))
    (cause,) = simulate(foreign_job(tmp_path / "job", nodes, nodes), astra_sim=stand_in(log)).causes
    assert cause.change_us == 80 and cause.text.endswith("0.68 times as long in all, but some take 1.80 times as long")


def test_a_factor_is_of_the_step_that_is_compared(stand_in, tmp_path):
    """Each of three steps has an all-reduce of 105, with its delay. It takes 150 in the typical one, and else 10."""
    job = three_steps(tmp_path)
    typical = job.report().of_steps[0]
    log = []
    for rank, nodes in job.nodes().groupby("rank"):
        log += [(rank, node.id, 0, 0) for node in nodes.itertuples() if "nccl" not in node.name]
        for step, node in enumerate(nodes[nodes.name.str.contains("nccl")].id, 1):
            log.append((rank, node, 0, 150 if step == typical else 10))
    texts = [cause.text for cause in simulate(job.prefix, astra_sim=stand_in(log_lines(*log))).causes]
    assert "calls of all_reduce among 2 ranks take 1.43 times as long" in texts


@pytest.mark.parametrize(("kernel_us", "words"), [(101, "take whole microseconds"), (150, "roofline mode")])
def test_roofline_mode_is_named_only_beyond_rounding(stand_in, tmp_path, kernel_us, words):
    job = foreign_job(tmp_path / "job", *[[foreign_node(1, us=100)]] * 2)
    (cause,) = simulate(job, astra_sim=stand_in(log_lines((0, 1, 0, kernel_us), (1, 1, 0, kernel_us)))).causes
    assert words in cause.text


def test_with_the_clusters_flags_the_job_is_first_predicted(stand_in, tmp_path):
    job = three_steps(tmp_path)
    log = log_lines(*((node.rank, node.id, 0, 1) for node in job.nodes().itertuples()))
    cluster = Cluster(1, None, 0.001)
    result = simulate(job.prefix, astra_sim=stand_in(log), cluster=cluster)
    assert result.step_us == pytest.approx(job.replay(WhatIf(cluster=cluster)).step_us, rel=1e-3)
    assert result.step_us > 1024  # the all-reduce's bytes, at one a microsecond


def test_our_step_is_the_replays_although_the_ranks_started_apart(stand_in, tmp_path):
    """Rank 1 starts 300 late, so rank 0's all-reduce of 400 is mostly waiting."""
    traces = [Trace(tmp_path / "t", rank, groups={"0": (0, 1)}, late=300 * rank) for rank in (0, 1)]
    job = loaded(*(trace.collective("allreduce", 0, 10, 400 - 300 * trace.rank) for trace in traces))
    nodes = [(node.rank, node.id, 0, 1) for node in job.nodes().itertuples()]
    result = simulate(job.prefix, astra_sim=stand_in(log_lines(*nodes)))
    assert result.step_us == job.replay().step_us and result.window_us == 110


def test_a_job_of_one_rank_runs_beside_a_copy(stand_in, tmp_path):
    job = loaded(Trace(tmp_path / "t", world=1).op("aten::mm", 0, 100))
    nodes = [
        (rank, node.id, 0, 100 if node.name == "aten::mm" else 0)
        for node in job.nodes().itertuples()
        for rank in (0, 1)
    ]
    result = simulate(job.prefix, astra_sim=stand_in(log_lines(*nodes)))
    assert (result.step_us, result.astra_sim_step_us) == (100, 100) and "rank_doubled" in keys(result.notes)
    part = loaded(Trace(tmp_path / "part", world=2).op("aten::mm", 0, 100))
    assert "no graph of rank 1" in chakra("simulate", part.prefix, "--astra-sim", stand_in([]), status=1)


def test_its_run_is_a_job_for_report_and_diff(job, stand_in, tmp_path):
    printed = chakra("simulate", job, "--astra-sim", stand_in(log_lines(*RUN)), "-o", tmp_path / "run")
    assert "Step time: 0.150 ms in our replay, 0.280 ms in ASTRA-sim (+86.67%)" in printed
    assert chakra_json("diff", job, tmp_path / "run")["change_us"] == 130
    assert "as ASTRA-sim ran it" in chakra("report", tmp_path / "run")


def test_a_run_that_falls_short_is_an_error(job, stand_in, tmp_path, monkeypatch):
    with pytest.raises(ChakraError, match=r"status 1 before ranks 1 finished.\s.*out of memory"):
        simulate(job, astra_sim=stand_in([], finished=(0,), last_words="out of memory"))
    with pytest.raises(ChakraError, match="lacks 1 of the 5 nodes"):
        simulate(job, astra_sim=stand_in(log_lines(*RUN[1:])))
    (tmp_path / "job.1.et").unlink()
    assert "no graph of rank 1" in chakra("simulate", job, "--astra-sim", stand_in([]), status=1)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert "is not on the PATH" in chakra("simulate", job, status=1)


@pytest.mark.parametrize("given", ["log/log.log", "log/log.1.log", "log"])
def test_a_rotated_log_is_read_whole_and_without_earlier_runs(job, tmp_path, given):
    lines = log_lines(*((rank, node, 2 * start, 2 * end) for rank, node, start, end in RUN)) + log_lines(*RUN)
    (tmp_path / "log").mkdir()
    for name, part in (("log.2.log", lines[:13]), ("log.1.log", lines[13:17]), ("log.log", lines[17:])):
        (tmp_path / "log" / name).write_text("".join(part))
    result = chakra_json("timeline", job, "--astra-log", tmp_path / given, "-o", tmp_path / "timeline.json")
    assert [note["key"] for note in result["notes"] if "log" in note["text"]] == ["earlier_runs"]
    events = [event for event in json.loads((tmp_path / "timeline.json").read_text())["traceEvents"] if "dur" in event]
    assert max(event["ts"] + event["dur"] for event in events) == 280


class TestStarterFiles:
    def dimensions(self, prefix):
        """The ranks, the bytes a microsecond and the microseconds through the switch of each."""
        text = prefix.with_name(f"{prefix.name}.network.yml").read_text()
        columns = [
            json.loads(re.search(rf"{key}: (\[.*\])", text)[1]) for key in ("npus_count", "bandwidth", "latency")
        ]
        return [(ranks, gb * 2**30 / 1e6, 2 * ns / 1000) for ranks, gb, ns in zip(*columns, strict=True)]

    def gathering(self, folder, groups, shard_bytes, window_us):
        traces = [
            Trace(folder, rank, 16, groups, devices=[{"id": 0, "name": "NVIDIA H100 80GB HBM3"}]) for rank in range(16)
        ]
        for trace in traces:
            trace.op("aten::empty", 0, window_us)
            for position, (name, members) in enumerate(groups.items()):
                if trace.rank in members:
                    shard = tensor(shard_bytes // 4)
                    trace.collective(
                        "_allgather_base",
                        10 + 20 * position,
                        200 * (1 + position),
                        100,
                        shard,
                        group=name,
                        size=len(members),
                    )
        return traces

    def test_a_subgroup_gets_the_bandwidth_of_all_its_cards(self, tmp_path):
        """Four of each group's eight ranks share a node, so it has four cards. ASTRA-sim's ring has seven steps."""
        groups = {"1": range(0, 16, 2), "2": range(1, 16, 2)}
        job = loaded(*self.gathering(tmp_path / "t", groups, 10**8, 5000), cluster=Cluster(8, 450, 50))
        (first, *_), (_, bytes_per_us, latency_us) = self.dimensions(tmp_path / job.prefix)
        ours_us = collective_time(Network("h100", 8, 450, 50), "all_gather", 10**8, Placement(8, 2, 4)).total()
        assert first == 2 and 7 * (10**8 / bytes_per_us + latency_us) == pytest.approx(ours_us, rel=0.01)
        assert bytes_per_us == pytest.approx(4 * 50_000, rel=0.1)

    def test_the_fit_feels_oversubscribed_leaves(self, tmp_path):
        """A leaf holds one node, and at 4:1 its eight cards share two uplinks."""
        groups = {"1": range(0, 16, 2), "2": range(1, 16, 2)}
        cluster = Cluster(8, 450, 50, gpus_per_leaf=8, oversubscription=4)
        job = loaded(*self.gathering(tmp_path / "t", groups, 10**8, 5000), cluster=cluster)
        assert self.dimensions(tmp_path / job.prefix)[1][1] == pytest.approx(50_000, rel=0.1)

    def test_the_real_links_stay_where_they_do_well_enough(self, tmp_path):
        groups = {"1": range(0, 16, 2), "2": range(1, 16, 2)}
        job = loaded(*self.gathering(tmp_path / "t", groups, 10**8, 10**6), cluster=Cluster(8, 450, 50))
        assert "bandwidth: [ 450, 50 ]" in (tmp_path / f"{job.prefix}.network.yml").read_text()

    def test_groups_that_must_share_a_dimension_are_warned_of_with_the_factor(self, tmp_path):
        """Experts within a node and replicas across four nodes are both neighbours in rank."""
        job = {"ranks": 64, "batch": 64, "sequence": 4096, "layers": 2, "gpu": "h100-sxm", "inter_node_bandwidth": 5}
        frame = plan("qwen3-30b-a3b", output=tmp_path / "job", **job, **FIXED | {"ep": 8, "pp": 2})
        texts = [note["text"] for note in frame.attrs["notes"] if note["key"] == "slow_link_overfelt"]
        assert re.search(r"all_to_all among 8 ranks that will take about [\d.]+ times as long", " ".join(texts))


@pytest.mark.skipif(not shutil.which(PROGRAM), reason="ASTRA-sim is not on the PATH")
@pytest.mark.parametrize("layout", [{"framework": "torchtitan", "tp": 2}, {"tp": 2, "pp": 2}, {"ep": 8}])
def test_the_real_one_agrees_with_our_replay(tmp_path, layout):
    model = "mixtral-8x7b" if "ep" in layout else "llama3-8b"
    job = {"ranks": 16, "batch": 16, "sequence": 8192, "layers": 4, "gpu": "h100-sxm", "inter_node_bandwidth": 50}
    plan(model, output=tmp_path / "job", **job, **FIXED | layout)
    result = simulate(tmp_path / "job", output=tmp_path / "run")
    assert abs(result.change) < 0.15
    assert load(tmp_path / "run").replay().step_us == pytest.approx(result.astra_sim_step_us, rel=0.01)


class TestLaterSchemas:
    STORAGE = b"\x5a\x0c" + b"\x08\x01" + b"\x52\x08" + b"\x08\x03\x12\x01a\x28\x80\x20"  # a read of 4,096 from "a"
    UNKNOWN = b"\xa0\x06\x07"  # field 100 is 7

    @pytest.fixture
    def graphs(self, tmp_path):
        frames = [message("GlobalMetadata")(version="1.0").SerializeToString() + self.UNKNOWN]
        for number, (kind, more) in enumerate(((8, self.STORAGE), (9, b""), (10, b""), (4, self.UNKNOWN))):
            node = message("Node")(id=number, name="n", type=kind, duration_micros=10, data_deps=range(number))
            frames.append(node.SerializeToString() + more)
        for rank in (0, 1):
            (tmp_path / f"job.{rank}.et").write_bytes(b"".join(varint(len(frame)) + frame for frame in frames))
        return tmp_path / "job"

    def test_dump_shows_them(self, graphs):
        metadata, *nodes = map(json.loads, chakra("dump", f"{graphs}.0.et").splitlines())
        assert [node["type"] for node in nodes] == ["STORAGE_NODE", "BATCH_NODE", "CHECKPOINT_NODE", "COMP_NODE"]
        read = {"op": "FS_OP_READ", "pathname": "a", "size_bytes": 4096}
        assert nodes[0]["storage"] == {"level": "STORAGE_LEVEL_FS", "fs": read}
        assert metadata["unknown_fields"] == nodes[3]["unknown_fields"] == "oAYH"

    def test_check_knows_them_and_a_replay_gives_them_their_time(self, graphs):
        result = chakra_json("check", graphs)
        assert result["ok"] and "storage_nodes" in [warning["code"] for warning in result["warnings"]]
        assert chakra_json("replay", graphs)["step_us"] == 40

    @pytest.mark.parametrize("command", ["repair", "replay"])
    def test_they_are_written_back(self, graphs, tmp_path, command):
        chakra(command, graphs, "-o", tmp_path / "again")
        metadata, *nodes = messages(tmp_path / "again.0.et")
        assert [node.type for node in nodes] == [8, 9, 10, 4] and nodes[0].storage.fs.size_bytes == 4096
        assert metadata.SerializeToString().endswith(self.UNKNOWN) and nodes[3].SerializeToString().endswith(
            self.UNKNOWN
        )


def test_communication_with_no_durations_takes_its_time_from_astra_sim(stand_in, tmp_path):
    def nodes():
        return [foreign_node(1, us=100), foreign_node(3, COLLECTIVE, after=(1,), us=0)]

    log = log_lines(*((rank, *node) for rank in (0, 1) for node in ((1, 0, 100), (3, 100, 180))))
    result = simulate(foreign_job(tmp_path / "job", nodes(), nodes()), astra_sim=stand_in(log))
    assert (result.step_us, result.astra_sim_step_us) == (180, 180)
    assert "comm_times_borrowed" in keys(result.notes)
