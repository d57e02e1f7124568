"""The README's commands run as they are written."""

import os
import re
import subprocess
import sys
from importlib.util import find_spec

from helpers import ROOT


def test_every_command_in_the_readme_runs(tmp_path):
    for folder in ("sample_traces", "examples"):
        (tmp_path / folder).symlink_to(ROOT / folder)
    blocks = re.findall(r"```sh\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    blocks = [
        block for block in blocks if not block.startswith("make") and ("dry-run" not in block or find_spec("torch"))
    ]
    path = os.path.dirname(sys.executable) + os.pathsep + os.environ["PATH"]
    assert len(blocks) >= 2
    for block in blocks:
        done = subprocess.run(["sh", "-ec", block], cwd=tmp_path, env=os.environ | {"PATH": path}, capture_output=True)
        assert done.returncode == 0, (block, done.stderr)
