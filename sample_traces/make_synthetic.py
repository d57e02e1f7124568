"""Write the synthetic GPU sample: python -m sample_traces.make_synthetic [FOLDER]"""

import sys
from pathlib import Path

from sample_traces.generator import Job, Style, run, write_traces

JOB = Job(tensor=2, data=2, stages=(4, 3), microbatches=4)


def main(folder: Path) -> None:
    write_traces(JOB, run(JOB), folder, Style(packed=True))


if __name__ == "__main__":
    main(Path(sys.argv[1]) if len(sys.argv) > 1 else Path(__file__).parent / "synthetic-gpu")
