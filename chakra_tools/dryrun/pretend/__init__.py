"""A pretend GPU, so that a script takes its CUDA paths."""
