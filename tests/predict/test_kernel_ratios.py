"""Each kernel's ratio, method and error on another GPU, between GPUs that reach their peaks."""

import pytest
from helpers import Trace, gpu_file, loaded, tensor

from chakra_tools.hardware.gpu import gpu_named
from chakra_tools.predict.other_gpu import NOT_MOVED, Method, Move, kernel_ratios

GEMM = "ampere_bf16_s16816gemm_bf16"


def matrix(*shape):
    return tensor(*shape, dtype="c10::BFloat16", size=2)


# A name, its operator and inputs, its microseconds and further arguments; then its ratio, its method and its error.
KERNELS = [
    ((GEMM, "aten::mm", [matrix(8192, 8192)] * 2, 12_000, {}), (1 / 4, Method.FLOPS, 0.22)),
    ((GEMM, "aten::mm", [matrix(1, 8192), matrix(8192, 8192)], 200, {}), (1 / 2, Method.BYTES, 0.22)),
    ((GEMM, "mine", [], 1000, {}), (1 / 4, Method.NAME, 0.3)),
    (("elementwise_kernel", "aten::relu", [tensor(10**8)], 1000, {"grid": [25, 4]}), (1 / 2, Method.BYTES, 0.22)),
    (("elementwise_kernel", "aten::relu", [tensor(10**8)], 1000, {"grid": [33, 3]}), (1, Method.UNCHANGED, 0.5)),
    (("elementwise_kernel", "mine", [], 5, {}), (1 / 2, Method.NAME, 0.3)),
    (("elementwise_kernel", "mine", [], 4.99, {}), (1 / 2, Method.FLOOR, 0.22)),
    (("elementwise_kernel", "aten::cudnn_convolution", [], 4, {}), (1 / 2, Method.FLOOR, 0.3)),  # a library's
    # 8 MB take 1,000 on 80% of 10 GB/s. Of a copy of unknown size, all but 5 is on the link.
    (("Memcpy HtoD", "mine", [], 2000, {"bytes": 8 * 10**6}), ((1000 + 1000 / 5) / 2000, Method.LINK, 0.25)),
    (("Memcpy DtoH", "mine", [], 500, {"bytes": 8 * 10**6}), (1 / 5, Method.LINK, 0.25)),
    (("Memcpy DtoH", "mine", [], 105, {}), ((5 + 100 / 5) / 105, Method.LINK, 0.25)),
    (("Memcpy DtoH", "mine", [], 2, {}), (1, Method.LINK, 0.25)),
    (("Memcpy PtoP", "mine", [], 200, {"bytes": 24 * 10**6}), ((100 + 100 * 3) / 200, Method.LINK, 0.25)),
]


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kernels")
    traces = [Trace(folder, rank) for rank in (0, 1)]
    for trace in traces:
        for number, ((name, operator, inputs, took, args), _) in enumerate(KERNELS):
            at = 20_000 * number
            call = trace.op(operator, at, 10, *inputs).call("cudaLaunchKernel", at + 1)
            trace.work(name, at + 5, took, call, cat="gpu_memcpy" if "Memcpy" in name else "kernel")["args"] |= args
    return loaded(*traces)._job


@pytest.fixture
def old(tmp_path):
    return gpu_named(gpu_file(tmp_path, "old", host_link=10))


def newer(folder, **more):
    return gpu_named(gpu_file(folder, "new", tflops=400, bandwidth=2000, host_link=50, link=100, sms=200, **more))


def test_each_kernel_changes_as_what_bounds_it_does(job, old, tmp_path):
    result = kernel_ratios(job, [None, Move(old, old)], newer(tmp_path))
    ratios, methods, errors = zip(
        *[(1, NOT_MOVED, 0)] * len(KERNELS), *(expected for _, expected in KERNELS), strict=True
    )
    assert result.ratio.tolist() == pytest.approx(ratios, rel=0.02)
    assert (result.method.tolist(), result.error.tolist()) == (list(methods), list(errors))


def test_a_move_back_undoes_an_earlier_one_and_a_move_to_the_same_gpu_is_none(job, old, tmp_path):
    new = newer(tmp_path)
    result = kernel_ratios(job, [Move(old, new), Move(new, old)], old)
    assert result.ratio[:5].tolist() == pytest.approx([4, 2, 4, 2, 1], rel=0.02)
    assert set(result.method[len(KERNELS) :]) == {NOT_MOVED}


@pytest.mark.parametrize(
    ("more", "factor"),
    [({"kineto_names": ["AMD Instinct"]}, 2), ({"kineto_names": ["AMD Instinct"], "curves": None}, 2 * 1.5)],
)
def test_another_maker_and_a_gpu_that_nobody_measured_each_widen_the_error(job, old, tmp_path, more, factor):
    assert kernel_ratios(job, [Move(old, old)] * 2, newer(tmp_path, **more)).error[0] == pytest.approx(0.22 * factor)
