"""Turn PyTorch traces into Chakra graphs; check, replay and predict them."""
