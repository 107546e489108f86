"""Runs every CPU and service benchmark with its peers, records results/cpu.json, and draws the chart.

python -m benchmarks

It takes about half an hour on two cores, 16 GB of memory, and `redis-server` on the path.
"""

import subprocess
import sys

from benchmarks import chart

SUITE = (
    "step",
    "corners",
    "interfaces",
    "host_time",
    "scale",
    "snapshots",
    "serving",
    "parameter_server",
    "freshness",
    "train_file",
)

failed = [name for name in SUITE if subprocess.call([sys.executable, "-m", f"benchmarks.{name}", "--record"])]
chart.main()
sys.exit(f"failed: {', '.join(failed)}" if failed else 0)
