"""Plan where the parts of a model should run."""
