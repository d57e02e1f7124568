"""Small jobs, each bound by something else, on which predictions are checked."""

from sample_traces.generator.training import Job

JOBS = {
    "pipeline": Job(),
    "mixed": Job(stages=(4,), tokens=1024, width=1024, microbatches=2, steps=2),
    "host-bound": Job(tokens=512, width=512),
    "sharded": Job(tensor=1, data=4, stages=(4,), microbatches=1, steps=2, sharded=True),
    "experts": Job(stages=(2,), microbatches=2, experts=True),
    "hidden": Job(tensor=1, data=4, stages=(8,), microbatches=1, steps=2, tokens=4096),
    "syncing": Job(tensor=1, stages=(1,), microbatches=6, tokens=2048, width=1024, python=90_000),
    "graphs": Job(stages=(6,), microbatches=1, steps=2, tokens=1024, width=1024, host_syncs=False),
}
