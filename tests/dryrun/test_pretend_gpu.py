"""Unedited scripts on the pretend GPU. It is made up, with 100 TFLOP/s and 1,000 GB/s, so that times are on paper."""

from textwrap import dedent, indent

import pytest
from helpers import collective_bytes, dry_run, gpu_file

from chakra_tools import check_job, load

pytestmark = pytest.mark.slow

pytest.importorskip("torch")
IMPORTS = "import os, torch, torch.distributed as dist\nfrom torch import nn\nfrom torch.nn import functional as F\n"
WIDTH = 1024
LINEAR = f"""
    model = nn.Linear({WIDTH}, {WIDTH}, bias=False).cuda()
    optimizer = torch.optim.SGD(model.parameters())
    x = torch.randn({WIDTH}, {WIDTH}, device="cuda")
"""
PRODUCT = 2 * WIDTH**3
HEADS = (
    'q, k, v = (torch.randn(1, 8, 4096, 64, device="cuda", dtype=torch.bfloat16, requires_grad=True) for _ in "qkv")'
)
FULL_ATTENTION = 14 * 8 * 4096**2 * 64  # two products forward, and five backward


@pytest.fixture
def run(tmp_path):
    def run_script(before, step, *flags, capability="9.0", status=0):
        loop = "for step in range(1000):\n" + indent(dedent(step), "    ")
        (tmp_path / "train.py").write_text(IMPORTS + dedent(before) + "\n" + loop)
        tflops = {"bfloat16": 100, "float16": 100, "float32": 10, "float8": 200}
        gpu = gpu_file(tmp_path, "paper", other_types=tflops, capability=capability, attained=dict.fromkeys(tflops, 1))
        return dry_run(f"--gpu={gpu}", "-o", tmp_path / "job", *flags, tmp_path / "train.py", status=status)

    return run_script


def keys(result):
    return {note["key"] for note in result["notes"]}


def kernels(tmp_path):
    """Those of rank 0 in the last step."""
    nodes = load(tmp_path / "job").nodes().query("rank == 0 and not on_host")
    return nodes[nodes.step == nodes.step.max()]


def test_the_script_sees_the_gpu_and_takes_cudas_paths(run, tmp_path):
    before = """
        assert torch.cuda.get_device_name() == "paper" and torch.cuda.get_device_capability() == (9, 0)
        assert 70e9 < torch.cuda.get_device_properties(0).total_memory < 86e9
        dist.init_process_group("nccl")
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        model = nn.parallel.DistributedDataParallel(nn.Linear(1024, 1024, bias=False).cuda())
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        scaler = torch.amp.GradScaler()
    """
    step = """
        with torch.autocast("cuda"):
            y = model(torch.randn(1024, 1024, device="cuda"))
            assert y.dtype == torch.float16 and y.exp().dtype == torch.float32
        scaler.scale(y.sum()).backward()
        scaler.step(optimizer)
        scaler.update()
    """
    result = run(before, step, "--ranks=4")
    assert result["flops"] == {"float16": 4 * 2 * PRODUCT}
    assert collective_bytes(tmp_path / "job") == {"all_reduce": 4 * WIDTH**2}
    assert kernels(tmp_path).name.str.contains("fused_adamw").sum() == 1
    assert check_job(tmp_path / "job").faults == []


def test_a_step_holds_all_its_microbatches_and_optimizers_and_no_evaluation(run):
    before = LINEAR + "    other = torch.optim.SGD([nn.Parameter(torch.ones(1, device='cuda'))])"
    step = """
        if step == 0:
            with torch.no_grad():
                for _ in range(20):
                    model(x)
        for _ in range(3):
            with torch.profiler.record_function(f"ProfilerStep#{step}"):
                model(x).sum().backward()
        optimizer.step()
        other.step()
    """
    result = run(before, step)
    assert result["flops"] == {"float32": 3 * 2 * PRODUCT}
    assert result["step_us"] > 3 * 2 * PRODUCT / 10e6


def test_skip_and_steps_choose_the_steps(run):
    step = "for _ in range(step + 1):\n    model(x).sum().backward()\noptimizer.step()"
    assert run(LINEAR, step, "--skip=4", "--steps=1")["flops"] == {"float32": 5 * 2 * PRODUCT}


@pytest.mark.parametrize("steps", [1, 2])
@pytest.mark.parametrize(("wait", "products"), [("side.wait_stream(torch.cuda.current_stream())", 2), ("", 1)])
def test_a_side_stream_waits_for_the_step_before(run, steps, wait, products):
    """Without the wait, its product runs beside the main stream's of the step before."""
    before = LINEAR + "    side = torch.cuda.Stream()\n    x = x.repeat(16, 1)"
    step = f"""
        {wait}
        with torch.cuda.stream(side):
            x @ model.weight.detach()
        torch.cuda.current_stream().wait_stream(side)
        model(x)
        optimizer.step()
    """
    assert run(before, step, f"--steps={steps}")["step_us"] == pytest.approx(products * 16 * PRODUCT / 10e6, rel=0.1)


def test_a_script_that_profiles_itself_runs(run):
    before = (
        LINEAR + "    profiler = torch.profiler.profile(schedule=torch.profiler.schedule(wait=0, warmup=1, active=1))"
    )
    step = "model(x).sum().backward()\noptimizer.step()\nprofiler.step()"
    assert run(before + "\n    profiler.start()", step)["flops"] == {"float32": 2 * PRODUCT}


def test_inference_is_found_by_its_repetition_and_doubts_are_told(run):
    before = """
        dist.init_process_group("nccl")
        model = nn.Linear(1024, 1024).cuda()
    """
    result = run(before, "with torch.no_grad():\n    model(torch.randn(1024, 1024, device='cuda'))", "--ranks=2")
    assert result["flops"] == {"float32": 2 * PRODUCT}
    assert keys(result) >= {"no_optimizer", "no_communication"}


def test_an_idle_optimizer_and_unknown_flops_are_told(run):
    before = f"""{LINEAR}
    idle = torch.optim.Adam([nn.Parameter(torch.ones(1, device="cuda"))])
    mystery = torch.library.custom_op("mine::gemm", lambda x: 1 / 0, mutates_args=(), schema="(Tensor x) -> Tensor")
    mystery.register_fake(torch.empty_like)
    """
    result = run(before, "model(mystery(x)).sum().backward()\noptimizer.step()")
    assert keys(result) >= {"optimizer_never_ran", "flops_unknown"}


def test_host_memory_is_not_the_gpus_and_copies_cost_pcie(run):
    before = """
        on_host = nn.Linear(200_000, 200_000)  # 160 GB
        model = nn.Sequential(*(nn.Tanh() for _ in range(16)))
        x = nn.Parameter(torch.randn(1 << 24, device="cuda"))
        optimizer = torch.optim.SGD([x])
    """
    step = "with {}:\n    loss = model(x).sum()\nloss.backward()\noptimizer.step()\noptimizer.zero_grad()"
    size = 4 << 24
    kept = run(before, step.format("torch.enable_grad()"))
    offloaded = run(before, step.format("torch.autograd.graph.save_on_cpu(pin_memory=True)"))
    assert 17 * size <= kept["peak_bytes"] < 20 * size and offloaded["peak_bytes"] < 6 * size
    assert offloaded["step_us"] - kept["step_us"] == pytest.approx(2 * 16 * size / (0.8 * 31e3), rel=0.1)


def test_compiled_code_fuses_and_saves_less(run, tmp_path):
    before = """
        x = nn.Parameter(torch.randn(1 << 26, device="cuda"))
        optimizer = torch.optim.SGD([x])
        chain = lambda x: x.sin().cos().sin().cos().sum()
    """
    step = "{}(x).backward()\noptimizer.step()\noptimizer.zero_grad()"
    size = 4 << 26
    eager = run(before, step.format("chain"))
    compiled = run(before + "    fused = torch.compile(chain)", step.format("fused"))
    # Forward reads x; backward reads it and writes the gradient; SGD reads both and writes x.
    assert compiled["step_us"] == pytest.approx(6 * size / 1e6, rel=0.02) and eager["step_us"] > 4 * compiled["step_us"]
    assert compiled["peak_bytes"] == pytest.approx(2 * size, rel=0.01) and eager["peak_bytes"] > 5 * size


def test_a_cuda_graph_launches_the_same_kernels_at_little_cost(run, tmp_path):
    before = """
        x = torch.randn(64, 64, device="cuda")
        def chain():
            y = x
            for _ in range(100):
                y = y @ x
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            chain()
    """
    result = run(before, "graph.replay()")
    assert result["flops"] == {"float32": 100 * 2 * 64**3} and len(kernels(tmp_path)) == 100
    assert result["step_us"] < 100 * 4  # less than the launches alone would take


@pytest.mark.parametrize(("imbalance", "busiest"), [(1, 1024), (2, 2048)])
def test_routing_is_balanced_or_as_asked(run, tmp_path, imbalance, busiest):
    before = """
        router = nn.Linear(256, 8, bias=False).cuda()
        experts = nn.ModuleList(nn.Linear(256, 256, bias=False) for _ in range(8)).cuda()
        optimizer = torch.optim.SGD(experts.parameters())
        x = torch.randn(4096, 256, device="cuda")
    """
    step = """
        chosen = router(x).topk(2).indices
        sum(expert(x[(chosen == number).any(1)]).sum() for number, expert in enumerate(experts)).backward()
        optimizer.step()
    """
    result = run(before, step, f"--expert-imbalance={imbalance}")
    assert result["flops"] == {"float32": 2 * 4096 * 256 * 8 + 2 * 2 * 8192 * 256**2} and "routing" in keys(result)
    assert kernels(tmp_path).query("family == 'matmul'").flops.max() == pytest.approx(2 * busiest * 256**2, rel=0.01)


@pytest.mark.parametrize("rotation", ["allgather", "alltoall"])
def test_context_parallelism_keeps_all_flops(run, tmp_path, rotation):
    before = f"""
        from torch.distributed.tensor.experimental import context_parallel
        from torch.distributed.tensor.experimental._attention import set_rotate_method
        dist.init_process_group("nccl")
        mesh = dist.init_device_mesh("cuda", (4,))
        set_rotate_method("{rotation}")
        weight = nn.Parameter(torch.ones(1, device="cuda", dtype=torch.bfloat16))
        optimizer = torch.optim.SGD([weight])
    """
    step = """
        x = torch.randn(1, 8, 4096, 64, device="cuda", dtype=torch.bfloat16)
        with context_parallel(mesh, buffers=[x], buffer_seq_dims=[2]):
            F.scaled_dot_product_attention(x * weight, x * weight, x * weight, is_causal=True).sum().backward()
        optimizer.step()
    """
    assert run(before, step, "--ranks=4")["flops"] == {"bfloat16": FULL_ATTENTION // 2}
    assert check_job(tmp_path / "job").faults == []


def test_flex_attention_costs_the_blocks_that_its_mask_leaves(run):
    before = f"""
        from torch.nn.attention.flex_attention import create_block_mask, flex_attention
        {HEADS}
        scores = torch.randn(4096, device="cuda")
        mask = create_block_mask(lambda b, h, query, key: query // 1024 == key // 1024, None, None, 4096, 4096)
        optimizer = torch.optim.SGD([q])
    """
    step = "flex_attention(q, k, v, block_mask=mask).sum().backward()\noptimizer.step()"
    quarter = run(before, step)
    assert quarter["flops"] == {"bfloat16": FULL_ATTENTION // 4}

    by_data = "lambda b, h, query, key: scores[query] > scores[key]"
    unknown = run(before.replace("lambda b, h, query, key: query // 1024 == key // 1024", by_data), step)
    assert unknown["flops"] == {"bfloat16": FULL_ATTENTION} and "mask_unknown" in keys(unknown)
    assert unknown["step_range_us"][0] < quarter["step_us"] < unknown["step_us"] / 2


@pytest.mark.parametrize(
    ("capability", "chosen", "flags", "backend"),
    [
        ("9.0", None, [], "cudnn"),
        ("8.0", None, [], "flash"),
        ("9.0", "FLASH_ATTENTION", [], "flash"),
        ("9.0", "FLASH_ATTENTION", ["--attention=efficient"], "efficient"),
    ],
)
def test_attention_takes_the_backend_that_is_asked_for(run, tmp_path, capability, chosen, flags, backend):
    context = f"nn.attention.sdpa_kernel(nn.attention.SDPBackend.{chosen})" if chosen else "torch.enable_grad()"
    step = f"with {context}:\n    F.scaled_dot_product_attention(q, k, v).sum().backward()\noptimizer.step()"
    result = run(f"{HEADS}\noptimizer = torch.optim.SGD([q])", step, *flags, capability=capability)
    assert result["flops"] == {"bfloat16": FULL_ATTENTION}
    assert [backend in name for name in kernels(tmp_path).query("family == 'attention'").name] == [True, True]


@pytest.mark.parametrize(
    ("mode", "dropout", "flags", "backend"),
    [
        ("False", 0.1, [], "flash"),
        ("False", 0.125, [], "cudnn"),
        ("False", 0.1, ["--attention=cudnn"], "cudnn"),
        ("True", 0, [], "flash"),
        ("True, warn_only=True", 0, [], "cudnn"),
    ],
)
def test_cudnn_takes_only_dropout_in_sixteenths_and_no_deterministic_mode(run, tmp_path, mode, dropout, flags, backend):
    step = f"F.scaled_dot_product_attention(q, k, v, dropout_p={dropout}).sum().backward()"
    result = run(f"torch.use_deterministic_algorithms({mode})\n{HEADS}", step, *flags)
    assert [backend in name for name in kernels(tmp_path).query("family == 'attention'").name] == [True, True]
    assert ("deterministic" in keys(result)) == mode.startswith("True")


def test_a_script_that_chooses_the_cpu_gets_the_gpus_own_backend(run, tmp_path):
    run(HEADS.replace('"cuda"', '"cpu"'), "F.scaled_dot_product_attention(q, k, v).sum().backward()")
    assert kernels(tmp_path).query("family == 'attention'").name.str.contains("cudnn").tolist() == [True, True]


def test_float8_runs_at_its_own_rate(run):
    before = """
        x = torch.empty(8192, 8192, device="cuda", dtype=torch.float8_e4m3fn)
        one = torch.ones((), device="cuda")
        whole = F.ScalingType.TensorWise
    """
    step = """
        torch._scaled_mm(x, x.T, one, one, out_dtype=torch.bfloat16)
        F.scaled_mm(x, x.T, one, whole, one, whole)
    """
    result = run(before, step)
    assert result["flops"] == {"float8": 2 * 2 * 8192**3}
    assert result["step_us"] == pytest.approx(2 * 2 * 8192**3 / 200e6, rel=0.01)


def test_flash_attns_own_operator_is_attention(run):
    before = """
        schema = (
            "(Tensor q, Tensor k, Tensor v, float dropout_p, float softmax_scale, bool causal,"
            " SymInt window_size_left, SymInt window_size_right) -> Tensor"
        )
        forward = torch.library.custom_op(
            "flash_attn::_flash_attn_forward", lambda *_: 1 / 0, mutates_args=(), device_types="cuda", schema=schema
        )
        forward.register_fake(lambda q, *_: torch.empty_like(q))
        q = torch.randn(1, 4096, 8, 64, device="cuda", dtype=torch.bfloat16)
    """
    assert run(before, "forward(q, q, q, 0.0, 1.0, True, -1, -1)")["flops"] == {"bfloat16": 2 * 8 * 4096**2 * 64}


def test_without_a_compiler_it_says_so_and_runs_on_the_cpu(run, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("CXX", "no-such-compiler")
    before = LINEAR.replace(".cuda()", "").replace('"cuda"', '"cuda" if torch.cuda.is_available() else "cpu"')
    result = run(before, "model(x).sum().backward()\noptimizer.step()")
    (note,) = [note for note in result["notes"] if note["key"] == "no_pretend_gpu"]
    assert "Install g++" in note["text"] and result["flops"] == {"float32": 2 * PRODUCT}


def test_a_script_for_the_cpu_whose_capture_is_in_a_module_still_runs(run, tmp_path):
    (tmp_path / "loop.py").write_text("import chakra_tools\nrecorder = chakra_tools.capture('unused').__enter__()")
    before = LINEAR.replace(".cuda()", "").replace('"cuda"', '"cpu"')
    before += "    from loop import recorder\n    torch.cpu.current_stream().synchronize()"
    result = run(before, "model(x).sum().backward()\noptimizer.step()\nrecorder.step()")
    assert result["flops"] == {"float32": 2 * PRODUCT} and "cpu_as_gpu" in keys(result)


@pytest.mark.parametrize("mistake", ["import no_such_module", "{}['key']", "nn.Linear(3, 3)(torch.ones(4))"])
def test_the_scripts_own_error_is_not_called_ours(run, mistake):
    result = run("", mistake, status=1)
    assert f"line 6: {mistake}" in result["error"] and "limit of ours" not in str(result)


@pytest.mark.parametrize(("dtype", "syncs"), [("bfloat16", 0), ("float16", 3), ("float32", 3)])
def test_a_grouped_matmul_runs_in_each_type_and_syncs_unless_in_bfloat16(run, tmp_path, dtype, syncs):
    before = f"""
        experts = nn.Parameter(torch.randn(4, {WIDTH}, 512, device="cuda", dtype=torch.{dtype}))
        optimizer = torch.optim.SGD([experts])
        x = torch.randn(2048, {WIDTH}, device="cuda", dtype=torch.{dtype}, requires_grad=True)
        offsets = torch.tensor([512, 1024, 1536, 2048], dtype=torch.int32, device="cuda")
    """
    step = """
        y = F.grouped_mm(x, experts, offs=offsets)
        assert (y.shape, y.dtype) == ((2048, 512), x.dtype)
        y.square().sum().backward()
        optimizer.step()
    """
    result = run(before, step)
    matmuls = kernels(tmp_path).query("family == 'matmul'")
    assert list(matmuls.flops) == [2 * 2048 * WIDTH * 512] * 3 and set(matmuls.dtype) == {dtype}
    nodes = load(tmp_path / "job").nodes()
    assert len(nodes[(nodes.step == nodes.step.max()) & (nodes.role == "sync")]) == syncs
    assert ("grouped_matmul_syncs" in keys(result)) == bool(syncs)


def test_a_rank_reuses_only_the_compiled_graphs_that_are_like_its_own(run, tmp_path):
    before = """
        from torch._dynamo.utils import counters
        rank = int(os.environ["RANK"])
        torch.cuda.set_device(rank)
        # Rank 1 has rank 0's graph on another GPU, and rank 2 has a graph with a second product.
        once = lambda x: model(x + torch.ones(1, device=x.device)).relu()
        forward = torch.compile(once if rank < 2 else lambda x: model(model(x)))
    """
    step = """
        forward(x).sum().backward()
        assert counters["aot_autograd"]["autograd_cache_hit"] == (rank == 1)
        optimizer.step()
    """
    result = run(dedent(before) + dedent(LINEAR), step, "--ranks=3")
    assert result["flops"] == {"float32": (2 + 2 + 5) * PRODUCT}
    nodes = load(tmp_path / "job").nodes().query("not on_host")
    assert nodes.query("rank == 1").name.tolist() == nodes.query("rank == 0").name.tolist()


def test_an_evaluation_before_training_keeps_its_peak_though_its_batches_are_repeated(run):
    before = f"""
        evaluate = torch.compile(lambda x: x @ x.T @ x)
        batch = torch.randn(8192, {WIDTH}, device="cuda")
        with torch.no_grad():
            kept = [evaluate(batch) for _ in range(20)]
        assert len({{part.data_ptr() for part in kept}}) == 20 and kept[-1].shape == batch.shape
        del kept
    """
    result = run(dedent(LINEAR) + dedent(before), "model(x).sum().backward()\noptimizer.step()")
    assert result["flops"] == {"float32": 2 * PRODUCT}
    # The last batch has the weight and x, itself and 20 results, and the square of its rows.
    assert result["peak_bytes"] == 4 * (2 * WIDTH**2 + 21 * 8192 * WIDTH + 8192**2)


def test_a_custom_operator_of_plain_pytorch_is_followed_and_one_that_reads_values_is_not(run):
    before = """
        def operator(name, body):
            made = torch.library.custom_op(name, body, mutates_args=(), schema="(Tensor a) -> Tensor")
            made.register_fake(torch.empty_like)
            return made

        square = operator("mine::square", lambda a: torch.relu(a @ a))
        reading = operator("mine::reading", lambda a: a @ a if a.sum() > 0 else a + 1)
        x = torch.randn(512, 512, device="cuda")
    """
    result = run(before, "square(x)\nreading(x)")
    assert result["flops"] == {"float32": 2 * 512**3}
    assert ["mine::reading" in note["text"] for note in result["notes"] if note["key"] == "flops_unknown"] == [True]


def test_cudnn_s_deterministic_convolutions_are_told(run):
    before = 'torch.backends.cudnn.deterministic = True\nx = torch.randn(8, 8, 64, 64, device="cuda")'
    assert "deterministic" in keys(run(before, "F.conv2d(x, x[..., :3, :3])"))
