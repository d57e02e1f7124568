"""The implementations of attention that PyTorch chooses among."""

from __future__ import annotations

BACKENDS = ("cudnn", "flash", "efficient", "math")
_PREFER_CUDNN = ("9.0", "10.0", "10.3")  # compute capabilities, from ATen's sdp_utils.cpp


def default_order(capability: str) -> tuple[str, ...]:
    """PyTorch takes the first that can handle the arguments."""
    if capability in _PREFER_CUDNN:
        return BACKENDS
    return "flash", "efficient", "math", "cudnn"
