"""Write copies of a job side by side, which exchange nothing: python -m benchmarks.side_by_side PREFIX RANKS OUTPUT"""

import sys

from chakra_tools.astra.runnable import runnable_graphs
from chakra_tools.notes import Notes
from chakra_tools.pipeline.loading import load_job
from chakra_tools.pipeline.writing import write_graphs
from chakra_tools.replay.run import measured_run
from chakra_tools.whatif.scale import replicate

if __name__ == "__main__":
    prefix, ranks, output = sys.argv[1:]
    job = load_job(prefix)
    wider, _ = replicate(measured_run(job), int(ranks), {rank: (rank,) for rank in job.ranks}, Notes())
    write_graphs(runnable_graphs(wider, [], Notes()), output, [])
