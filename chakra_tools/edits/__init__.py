"""Changes to the program, such as fewer host syncs, CUDA graphs or more replicas."""
