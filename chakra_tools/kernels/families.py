"""The family and the data type of a kernel, from its name and its operator's."""

from __future__ import annotations

import re
from functools import lru_cache

ARITHMETIC_FAMILIES = "matmul", "convolution", "attention"
# The first that fits wins: a convolution's kernel is often named as a matmul too.
_FAMILIES = {
    "attention": r"attention|attn|flash_(fwd|bwd)|fmha|sdpa",
    "convolution": r"conv(olution|_depthwise|_transpose|\dd|olve)|[wd]grad_|fprop|winograd|miopen.*conv",
    "matmul": r"(?<!fb)gemm|gemv|matmul|nvjet|^cijk_|aten::(_\w+_)?(b?mm|addmm_?|baddbmm_?|(add)?mv|dot|linear)$",
    "embedding": r"embedding",
    "normalization": r"(layer|batch|group|rms|instance)_?norm|\bbn_(fw|bw)",
    "softmax": r"softmax",
    "optimizer": r"multi_tensor_apply|_foreach_|_fused_(adam|sgd)|adam",
    "pooling": r"(max|avg)_?pool",
    "indexing": r"index|gather|scatter|sort",
    "reduction": r"reduce_kernel|triton_(red|per)_|aten::(sum|mean|a?max|a?min|argmax|argmin|norm|var|std|cumsum)$",
    "copy": r"memcpy|memset|copy_kernel|catarray|aten::(copy_|cat)$",
    "elementwise": r"elementwise|triton_poi_|dropout",
}
_DTYPES = {
    "float8": r"float8|fp8|e4m3|e5m2",
    "bfloat16": r"bfloat16|bf16",
    "float16": r"(?<![a-z])(half|float16|fp?16)|^h\d*gemm",
    "float64": r"(?<![a-z])(double|float64|dgemm)",
    "float32": r"(?<![a-z])(float(32)?(?![a-z0-9])|[t]?fp?32|sgemm|scudnn)",
}
_INTEGERS = {
    "bool": "bool",
    "byte": "uint8",
    "unsigned char": "uint8",
    "char": "int8",
    "signed char": "int8",
    "short": "int16",
    "short int": "int16",
    "int": "int32",
    "long": "int64",
    "long int": "int64",
    "long long": "int64",
}


def _compiled(patterns: dict[str, str]) -> dict[str, re.Pattern[str]]:
    return {name: re.compile(pattern) for name, pattern in patterns.items()}


@lru_cache(maxsize=1)
def _tables() -> tuple[dict[str, re.Pattern[str]], dict[str, re.Pattern[str]]]:
    return _compiled(_FAMILIES), _compiled(_DTYPES)


def _first_matching(patterns: dict[str, re.Pattern[str]], text: str) -> str:
    text = text.lower()
    return next((name for name, pattern in patterns.items() if pattern.search(text)), "")


@lru_cache(maxsize=4096)
def family_named(name: str) -> str:
    """Return the family of a kernel or an operator, or "" if its name does not tell."""
    return _first_matching(_tables()[0], name.partition("<")[0])


@lru_cache(maxsize=4096)
def dtype_named(kernel: str) -> str:
    return _first_matching(_tables()[1], kernel)


@lru_cache(maxsize=4096)
def dtype_of_tensors(types: tuple[str, ...]) -> str:
    """Return the dtype of an operator's first floating-point tensor, or else of its first integer tensor."""
    tensor_types = []
    for argument_type in types:
        # Execution traces call a tensor "Tensor(double)", and Kineto calls it "double". A scalar is "Double".
        if match := re.search(r"Tensor\(([^()]*)\)", argument_type):
            tensor_types.append(match.group(1))
        elif not argument_type[:1].isupper():
            tensor_types.append(argument_type)
    for name in tensor_types:
        if "complex" not in name and (dtype := dtype_named(name)):
            return dtype
    return next((_INTEGERS[name] for name in tensor_types if name in _INTEGERS), "")
