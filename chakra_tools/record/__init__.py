"""Record the traces of a real training run."""
