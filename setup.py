"""Builds csrc/ into a shared library with a plain C ABI, so the build needs no torch."""

import tempfile
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CCompilerError, ExecError

CSRC = Path("csrc")


class BuildKernels(build_ext):
    def build_extension(self, ext: Extension) -> None:
        if self._has_openmp():
            ext.extra_compile_args.append("-fopenmp")
            ext.extra_link_args.append("-fopenmp")
        super().build_extension(ext)

    def _has_openmp(self) -> bool:
        with tempfile.TemporaryDirectory() as folder:
            probe = Path(folder, "probe.cpp")
            probe.write_text("#include <omp.h>\nint main() { return omp_get_max_threads(); }\n")
            try:
                self.compiler.compile([str(probe)], folder, extra_postargs=["-fopenmp"])
            except (CCompilerError, ExecError):
                return False
        return True


kernels = Extension(
    "megatron_rl.ops._cpu_kernels",
    sources=sorted(str(path) for path in CSRC.glob("*.cpp")),
    depends=sorted(str(path) for path in CSRC.glob("*.h")),
    language="c++",
    extra_compile_args=["-std=c++17", "-O3", "-fopenmp-simd", "-fno-trapping-math"],
    optional=True,  # Every kernel has a torch reference, which runs when there is no compiler.
)

setup(ext_modules=[kernels], cmdclass={"build_ext": BuildKernels})
