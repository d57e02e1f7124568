"""One file a command: parse, call, print. Stages are imported late, so that --help is quick."""
