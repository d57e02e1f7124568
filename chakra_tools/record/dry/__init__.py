"""Run one rank of a script on fake tensors, and note what it would do."""
