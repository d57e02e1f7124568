"""Plan where the parts of a model should run: the search for a layout, and the balancing of a traced model."""
