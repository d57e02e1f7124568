"""Make a job of a script that ran on fake tensors."""
