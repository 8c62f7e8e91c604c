"""Runs the installed commands in real processes."""

import os
import subprocess
import sys
from pathlib import Path

BIN = Path(sys.executable).parent
ON_CPU = {**os.environ, "CUDA_VISIBLE_DEVICES": ""}


def run(*command, env=ON_CPU, **options):
    words = [str(word) for word in command]
    return subprocess.run(words, capture_output=True, text=True, env=env, timeout=900, **options)
