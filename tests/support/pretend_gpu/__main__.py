"""Runs a module or a command on the pretend GPU, and so every Python process that it starts.

python -m tests.support.pretend_gpu megatron_rl train FLAGS
python -m tests.support.pretend_gpu torch.distributed.run --nproc-per-node 2 -m megatron_rl ...
python -m tests.support.pretend_gpu --exec launch/gpu_report.sh kernels
"""

import os
import sys
from pathlib import Path

from tests.support.paths import ROOT


def main(words):
    if words in ([], ["--exec"]):
        sys.exit(__doc__)
    command = words[1:] if words[0] == "--exec" else [sys.executable, "-m", *words]
    _prepend("PYTHONPATH", Path(__file__).with_name("startup"), ROOT)
    _prepend("PATH", Path(sys.executable).parent)
    os.execvp(command[0], command)


def _prepend(variable, *folders):
    paths = [*map(str, folders), os.environ.get(variable)]
    os.environ[variable] = os.pathsep.join(filter(None, paths))


if __name__ == "__main__":
    main(sys.argv[1:])
