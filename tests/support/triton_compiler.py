"""Compiles kernels for a GPU that need not be there. Use it without `TRITON_INTERPRET`."""

import re
import subprocess
import tempfile
from contextlib import contextmanager
from types import SimpleNamespace
from unittest.mock import patch

import triton
from triton.backends.compiler import GPUTarget

LOAD_OF_16_BITS = re.compile(r"ld\.global\S*\.b16")


@contextmanager
def compiling_for(architecture):
    """Yields a list that gains each distinct kernel launched, which is compiled but not run.

    Triton's own launcher sees the arguments, so it specialises them as it would on the GPU.
    """
    compiled = []

    def compile_instead(kernel, grid):
        def compile_once(*args, **constants):
            binary = kernel.warmup(*args, grid=grid, **constants)
            if not any(binary is seen for seen in compiled):
                compiled.append(binary)

        return compile_once

    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: architecture,
            get_current_stream=lambda device: 0,
            get_current_target=lambda: GPUTarget("cuda", architecture, 32),
        )
    )
    with patch.object(triton.JITFunction, "__getitem__", compile_instead):
        yield compiled


def describe(binary):
    """Returns what a compiled kernel takes from the GPU, with memory in bytes."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(binary.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
        usage = dict(re.findall(r"(\w+):(\d+)", subprocess.check_output(command, text=True)))
    ptx = binary.asm["ptx"]
    # LLVM says in a comment after each block's label whether the block is in a loop.
    loops = "".join(block for block in re.split(r"\$L__BB\w+:|// %bb", ptx) if "Depth=" in block)
    return {
        "name": binary.name,
        "registers": int(usage["REG"]),
        "spilled": int(usage["STACK"]) + int(usage["LOCAL"]),
        "shared": binary.metadata.shared,
        "loads_16_bits": bool(LOAD_OF_16_BITS.search(ptx)),
        "loops_load_16_bits": bool(LOAD_OF_16_BITS.search(loops)),
        "has_loop": "scf.for" in binary.asm["ttir"],
        "copies_ahead": "cp.async.cg" in ptx,
    }
