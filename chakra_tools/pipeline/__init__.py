"""Finding files, workers, the cache, and reading and writing a job whole."""
