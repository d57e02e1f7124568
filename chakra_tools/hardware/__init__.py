"""What is known of kernels and networks, as pure functions."""
