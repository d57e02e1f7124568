"""Change the model in a traced step: its layers, batch, microbatches, precision and gradient buckets."""
