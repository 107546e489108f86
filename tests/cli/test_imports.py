"""Commands that need no torch do not wait for it, or hold its memory."""

import subprocess
import sys


def test_join_does_not_import_torch(tmp_path):
    command = "-X importtime -m gpuemb join --features a --actions b --out c --window 3d --print-sql"
    result = subprocess.run(
        [sys.executable, *command.split()], cwd=tmp_path, capture_output=True, text=True, check=True
    )
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "gpuemb.online.joiner.local" in imported
    assert "torch" not in imported
