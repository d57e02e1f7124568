"""The catalogue of operators and kernels: family, dtype, FLOPs and bytes."""
