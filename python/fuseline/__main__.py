import sys
from pathlib import Path

from fuseline.plugins.trust import objection

# `python -m` puts the current folder first on the path, where a checkpoint's torch.py would run.
if not sys.flags.safe_path and objection(Path(sys.path[0])):
    del sys.path[0]

from fuseline.cli.app import app

app(prog_name="fuseline")
