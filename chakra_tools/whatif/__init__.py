"""Changes to a job, each a function from graphs to graphs."""
