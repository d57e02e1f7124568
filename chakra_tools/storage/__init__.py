"""Load, write, check and repair a whole job on disk."""
