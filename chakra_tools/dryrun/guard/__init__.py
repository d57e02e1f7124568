"""Keep a script's changes to files in a scratch area, so that a dry run leaves the real files as they were."""
