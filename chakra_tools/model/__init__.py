"""The job model, and the one builder that fills it."""
