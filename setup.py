"""Builds csrc/ into shared libraries with a plain C ABI, so the build needs no torch."""

import os
import shutil
import subprocess
import tempfile
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CCompilerError, CompileError, ExecError

CSRC = Path("csrc")
GPU_ARCHITECTURES = ("80", "90", "100")


def find_nvcc() -> str | None:
    homes = [os.environ.get("CUDA_HOME", ""), "/usr/local/cuda"]
    in_homes = os.pathsep.join(f"{home}/bin" for home in homes if home)
    return shutil.which("nvcc") or shutil.which("nvcc", path=in_homes)


def sources(pattern: str) -> list[str]:
    return sorted(str(path) for path in CSRC.glob(pattern))


class BuildKernels(build_ext):
    def build_extension(self, ext: Extension) -> None:
        if ext is cuda_kernels:
            self._build_with_nvcc(ext)
            return
        if self._has_openmp():
            ext.extra_compile_args.append("-fopenmp")
            ext.extra_link_args.append("-fopenmp")
        super().build_extension(ext)

    def _build_with_nvcc(self, ext: Extension) -> None:
        target = Path(self.get_ext_fullpath(ext.name))
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            known = subprocess.check_output([NVCC, "--list-gpu-code"], text=True).split()
            chosen = [number for number in GPU_ARCHITECTURES if f"sm_{number}" in known]
            codes = [f"-gencode=arch=compute_{number},code=sm_{number}" for number in chosen]
            # PTX, which the driver compiles for any other GPU from Turing on.
            codes.append("-gencode=arch=compute_75,code=compute_75")
            options = ["-std=c++17", "-O3", "--shared", "-Xcompiler=-fPIC", *codes]
            subprocess.run([NVCC, *options, *ext.sources, "-o", target], check=True)
        except (OSError, subprocess.CalledProcessError) as error:
            raise CompileError(str(error)) from error

    def _has_openmp(self) -> bool:
        with tempfile.TemporaryDirectory() as folder:
            probe = Path(folder, "probe.cpp")
            probe.write_text("#include <omp.h>\nint main() { return omp_get_max_threads(); }\n")
            try:
                self.compiler.compile([str(probe)], folder, extra_postargs=["-fopenmp"])
            except (CCompilerError, ExecError):
                return False
        return True


# Both are optional: every kernel has a torch reference, which runs when there is no compiler.
cpu_kernels = Extension(
    "megatron_rl.ops._cpu_kernels",
    sources=sources("*.cpp"),
    depends=sources("*.h"),
    language="c++",
    extra_compile_args=["-std=c++17", "-O3", "-g0", "-fopenmp-simd", "-fno-trapping-math"],
    optional=True,
)
cuda_kernels = Extension("megatron_rl.ops._cuda_kernels", sources=sources("*.cu"), optional=True)
NVCC = find_nvcc()

setup(
    ext_modules=[cpu_kernels, cuda_kernels] if NVCC else [cpu_kernels],
    cmdclass={"build_ext": BuildKernels},
)
