"""GPUs and networks, and how long kernels and collectives take on them."""
