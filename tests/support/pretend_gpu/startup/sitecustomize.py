"""Python imports this as it starts, where this folder is on PYTHONPATH."""

import atexit
import os
import traceback


def _check_exit():
    try:
        pretend_gpu.check_exit()
    except RuntimeError:
        traceback.print_exc()
        os._exit(1)  # Python ignores what an exit handler raises.


if os.environ.get("CUDA_VISIBLE_DEVICES") != "":
    from tests.support import pretend_gpu

    atexit.register(_check_exit)  # Before the program's handlers, so it runs after them.
    pretend_gpu.install()
