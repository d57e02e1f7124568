"""Scripts that torchrun does not start in the usual way, and what a failed one is told."""

import subprocess
import sys
from textwrap import dedent

import pytest
from helpers import collective_bytes, dry_run, gpu_file

from chakra_tools import check_job, load

pytestmark = pytest.mark.slow

pytest.importorskip("torch")
IMPORTS = "import os, sys, torch, torch.distributed as dist, torch.multiprocessing as mp\nfrom torch import nn\n"
WIDTH = 512
WEIGHT_BYTES = 4 * WIDTH**2
ROW_FLOPS = 2 * WIDTH**2  # of one row through one layer, in one direction
# Rank r has 16 * (r + 1) rows, so the FLOPs show which ranks have run.
WORKER = f"""
    def work(index, world):
        torch.cuda.set_device(index)
        dist.init_process_group("nccl", init_method="tcp://127.0.0.1:29617", rank=index, world_size=world)
        model = nn.parallel.DistributedDataParallel(nn.Linear({WIDTH}, {WIDTH}, bias=False).cuda())
        optimizer = torch.optim.SGD(model.parameters())
        for _ in range(9):
            model(torch.randn(16 * (index + 1), {WIDTH}, device="cuda")).sum().backward()
            optimizer.step()
"""
PROCESSES = """
    if __name__ == "__main__":
        children = [mp.get_context("{}").Process(target=work, args=(index, 2)) for index in range(2)]
        for child in children:
            child.start()
        for child in children:
            child.join()
"""
SPAWN = """
    if __name__ == "__main__":
        mp.spawn(work, args=({},), nprocs=2)
"""
TRAIN = f"""
    optimizer = torch.optim.SGD(model.parameters(), momentum=0.9)
    for _ in range(9):
        model(torch.randn(rows, {WIDTH}, device=device)).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
"""


@pytest.fixture
def run(tmp_path):
    def run_script(*parts, flags=(), args=(), status=0):
        (tmp_path / "train.py").write_text(IMPORTS + "\n".join(map(dedent, parts)))
        gpu = gpu_file(tmp_path, "paper", capability="9.0")
        return dry_run(f"--gpu={gpu}", "-o", tmp_path / "job", *flags, tmp_path / "train.py", *args, status=status)

    return run_script


def keys(result):
    return {note["key"] for note in result["notes"]}


@pytest.mark.parametrize(
    "start",
    [SPAWN.format(2), PROCESSES.format("fork"), PROCESSES.format("spawn")],
    ids=["mp.spawn", "forked", "spawned"],
)
def test_each_child_of_the_script_is_a_rank(run, tmp_path, start):
    result = run(WORKER, start, flags=["--ranks=2"])
    assert result["flops"] == {"float32": 2 * (16 + 32) * ROW_FLOPS}
    assert collective_bytes(tmp_path / "job") == {"all_reduce": WEIGHT_BYTES}


def test_each_node_spawns_its_own_ranks(run):
    result = run(WORKER, SPAWN.format(4), flags=["--ranks=4", "--gpus-per-node=2", "--every-rank"])
    assert result["flops"] == {"float32": 2 * 2 * (16 + 32) * ROW_FLOPS}


@pytest.mark.parametrize(
    ("start", "flags", "told"),
    [
        (SPAWN.format(2), ["--ranks=1"], "starts 2 of its ranks itself"),
        (PROCESSES.format("fork"), ["--ranks=4"], "starts 2 of its ranks itself"),
        (PROCESSES.format("fork"), ["--ranks=1"], "starts 2 of its ranks itself"),
        (SPAWN.format(2), ["--ranks=4", "--gpus-per-node=2"], "world_size of 2"),
    ],
    ids=["too many spawned", "too few processes", "too many processes", "too small a world"],
)
def test_another_number_of_children_is_refused(run, start, flags, told):
    error = str(run(WORKER, start, flags=flags, status=1))
    assert told in error and "Give --ranks 2" in error


def test_ranks_in_a_pool_are_refused(run):
    start = 'mp.get_context("fork").Pool(2).starmap(work, [(0, 2), (1, 2)])'
    assert "pool of processes" in str(run(WORKER, start, flags=["--ranks=2"], status=1))


@pytest.mark.parametrize("helpers", [2, 3])
def test_spawned_helpers_all_do_their_work(run, helpers):
    prepare = f"""
        def write(index):
            open(f"{{sys.argv[0]}}.{{index}}", "w").close()

        mp.start_processes(write, nprocs={helpers}, start_method="fork")
        rows = sum(os.path.exists(f"{{sys.argv[0]}}.{{index}}") for index in range(9))
        device = "cuda"
        model = nn.Linear({WIDTH}, {WIDTH}, bias=False).cuda()
    """
    assert run(prepare, TRAIN, flags=["--ranks=2"])["flops"] == {"float32": 2 * 2 * helpers * ROW_FLOPS}


def test_a_world_size_that_is_not_the_jobs_gets_a_warning(run):
    assert "world_size_differs" in keys(run(WORKER, "work(0, 8)"))


def test_a_mesh_sets_the_device_if_the_script_has_not(run, tmp_path):
    sharded = f"""
        from torch.distributed.fsdp import fully_shard
        rows, device = 8, torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        dist.init_process_group("nccl", device_id=device)
        model = fully_shard(nn.Linear({WIDTH}, {WIDTH}, bias=False, device="meta")).to_empty(device=device)
    """
    assert run(sharded, TRAIN, flags=["--ranks=2"])["flops"] == {"float32": 2 * 2 * 8 * ROW_FLOPS}
    assert collective_bytes(tmp_path / "job")["reduce_scatter"] == WEIGHT_BYTES


def test_a_mesh_keeps_the_device_that_the_script_has_set(run):
    chosen = f"""
        torch.cuda.set_device(0)
        dist.device_mesh.init_device_mesh("cuda", (2,))
        assert torch.cuda.current_device() == 0
        rows, device, model = 8, "cuda", nn.Linear({WIDTH}, {WIDTH}).cuda()
    """
    assert run(chosen, TRAIN, flags=["--ranks=2"])["ranks_run"] == [0, 1]


@pytest.mark.parametrize(("rows", "device"), [(64, "cuda"), (62, "cpu")])
def test_data_parallel_shares_the_batch_and_leaves_the_rest_to_the_first_gpu(run, tmp_path, rows, device):
    model = f"""
        rows, device = {rows}, "{device}"
        inside, outside = (nn.Linear({WIDTH}, {WIDTH}, bias=False) for _ in range(2))
        model = nn.Sequential(nn.DataParallel(inside), outside).cuda()
    """
    result = run(model, TRAIN, flags=["--ranks=4"])
    # The first layer needs no gradient for its input, so it has two products and the second has three.
    assert result["flops"] == {"float32": (2 + 3) * rows * ROW_FLOPS}
    part = 4 * 16 * WIDTH
    scattered = 2 * part if device == "cuda" else part  # the outputs' gradients, and a batch that is on the GPU
    moved = {"broadcast": WEIGHT_BYTES, "reduce": WEIGHT_BYTES, "gather": part, "scatter": scattered}
    assert collective_bytes(tmp_path / "job") == moved
    assert result["memory_parts"]["optimizer_state"] == 2 * WEIGHT_BYTES
    assert "data_parallel_host" in keys(result)
    assert result["step_range_us"][1] > 3 * result["step_us"]  # the host bounds it, and four GPUs may take turns

    nodes = load(tmp_path / "job").nodes().query("not on_host and family == 'matmul'")
    assert nodes[nodes.step == nodes.step.max()].groupby("rank").size().tolist() == [5, 2, 2, 2]
    assert not check_job(tmp_path / "job").faults


@pytest.mark.parametrize(
    ("wrapped", "flags", "told"),
    [
        ("nn.DataParallel(layer, [0, 1])", ["--ranks=1"], "Give --ranks 2"),
        ("nn.DataParallel(layer)", ["--ranks=16"], "Give --ranks 8"),
        ("nn.DataParallel(layer)", ["--ranks=8"], "stay idle"),
    ],
)
def test_data_parallel_needs_a_rank_and_work_for_each_gpu(run, wrapped, flags, told):
    model = f'rows, device, layer = 4, "cuda", nn.Linear({WIDTH}, {WIDTH}).cuda()\nmodel = {wrapped}'
    assert told in str(run(model, TRAIN, flags=flags, status=1))


def test_a_model_that_is_spread_over_gpus_by_hand_is_refused(run):
    model = f"""
        class Spread(nn.Sequential):
            def forward(self, x):
                return self[1](self[0](x).to("cuda:1"))

        rows, device = 8, "cuda:0"
        model = Spread(*(nn.Linear({WIDTH}, {WIDTH}, device=f"cuda:{{index}}") for index in range(2)))
    """
    assert "keeps tensors on 2 GPUs" in run(model, TRAIN, flags=["--ranks=2"], status=1)["error"]


def test_a_gpu_that_the_node_lacks_is_named(run):
    error = run('torch.ones(8, device="cuda:1")', status=1)["error"]
    assert "invalid device ordinal. The script uses cuda:1" in error


@pytest.mark.parametrize("maker", ["mp", "mp.Manager()"])
@pytest.mark.parametrize(("wait", "status"), [("barrier.wait(); queue.put(1); queue.get()", 0), ("queue.get()", 1)])
def test_spawned_ranks_pass_a_barrier_and_never_hang_on_a_queue(run, maker, wait, status):
    start = f"""
        def wait_and_work(index, barrier, queue):
            {wait}
            work(index, 2)

        if __name__ == "__main__":
            maker = {maker}
            mp.spawn(wait_and_work, args=(maker.Barrier(2), maker.Queue()), nprocs=2)
    """
    result = run(WORKER, start, flags=["--ranks=2"], status=status)
    assert ".get for its parent or for another rank" in result["error"] if status else result["ranks_run"] == [0, 1]


@pytest.mark.parametrize("args", [["--", "--depth=2"], ["--depth=2", "--", "file"], ["--", "--", "file"]])
def test_the_script_gets_the_arguments_that_torchrun_would_give_it(run, args):
    parse = (
        "from torch.distributed.run import parse_args; import sys; print(parse_args(sys.argv[1:]).training_script_args)"
    )
    expected = subprocess.check_output([sys.executable, "-c", parse, "train.py", *args], text=True).strip()
    check = f'assert sys.argv[1:] == {expected}\nrows, device, model = 8, "cuda", nn.Linear({WIDTH}, 8).cuda()'
    assert run(check, TRAIN, args=args)["step_us"] > 0


def test_a_failure_shows_each_cause_with_its_line(run):
    script = """
        try:
            try:
                try:
                    {}["size"]
                except KeyError as error:
                    raise ValueError("no size") from error
            except ValueError:
                raise RuntimeError("bad config") from None
        except RuntimeError:
            sys.exit(3)
    """
    error = run(script, status=1)["error"]
    in_order = [
        "exited on rank 0: 3",
        "While handling: RuntimeError: bad config",
        'raise RuntimeError("bad config")',
        "While handling: ValueError: no size",
        "Caused by: KeyError: 'size'",
        '{}["size"]',
    ]
    places = [error.index(text) for text in in_order]
    assert places == sorted(places)


def test_a_refusal_of_ours_comes_before_the_error_that_hides_it(run):
    script = """
        try:
            torch.randn(9999, device="cuda").nonzero()
        except Exception as error:
            raise RuntimeError("the step failed") from error
    """
    error = run(script, status=1)["error"]
    assert error.index("a shape depends on data") < error.index("That ended in: RuntimeError: the step failed")


@pytest.mark.parametrize(("last_rows", "status"), [(1010, 0), (2000, 1)])
def test_a_large_job_whose_last_rank_has_other_work_is_refused(run, last_rows, status):
    start = f"""
        dist.init_process_group("nccl")
        rows, device = {last_rows} if dist.get_rank() == 71 else 1000, "cuda"
        model = nn.parallel.DistributedDataParallel(nn.Linear({WIDTH}, {WIDTH}).cuda())
    """
    result = run(start, TRAIN, flags=["--ranks=72"], status=status)
    assert "Rank 71 has other work" in result["error"] if status else result["ranks_run"] == [0, 1, 71]
