"""One rank of a dry run, in a process of its own. Only these modules import PyTorch."""
