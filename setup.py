"""Compiles `kernels/` into `rayllm/libkernels.so`, with nvcc and without torch."""

import hashlib
import importlib.util
import os
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext

SOURCES = sorted(Path("kernels").rglob("*.cu*"))
NVCC = None if os.environ.get("RAYLLM_CPU_ONLY") == "1" else shutil.which("nvcc")
FLAGS = ["-std=c++20", "-O3", "-lineinfo", "--threads=2", "-Xcompiler=-fPIC,-fvisibility=hidden,-Wno-narrowing"]
FLAGS += ["-Xfatbin=-compress-all", "-diag-suppress=2361"]  # narrowing, as when a size becomes a dim3
HOPPER = ["-gencode=arch=compute_90a,code=sm_90a"]
AMPERE = ["-gencode=arch=compute_80,code=[sm_80,compute_80]"]  # the PTX serves later GPUs
BLACKWELL = ("sm_100", "sm_120")  # from the 8.0 code, which the driver would else compile at the first start
AMPERE_ON_HOPPER = ["-gencode=arch=compute_80,code=sm_90"]


def digest(paths: list[Path]) -> str:
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()


def with_headers(source: Path) -> list[Path]:
    names = re.findall(r'#include "(.+)"', source.read_text())
    return [source, *(path for name in names for path in with_headers(Path("kernels", name)))]


class BuildKernels(build_ext):
    user_options = [*build_ext.user_options, ("ampere-only", None, "make Hopper run the 8.0 code, for tests")]
    boolean_options = [*build_ext.boolean_options, "ampere-only"]
    ampere_only = False

    @cached_property
    def portable_targets(self) -> list[str]:
        if self.ampere_only:
            return AMPERE_ON_HOPPER
        if os.environ.get("RAYLLM_NO_BLACKWELL"):
            return AMPERE + HOPPER
        known = subprocess.check_output([NVCC, "--list-gpu-code"], text=True).split()
        return [*AMPERE, *HOPPER, *(f"-gencode=arch=compute_80,code={code}" for code in BLACKWELL if code in known)]

    def get_ext_filename(self, fullname: str) -> str:
        # The library does not link to Python, so one file serves every version.
        return os.path.join(*fullname.split(".")) + ".so"

    def build_extension(self, ext: Extension) -> None:
        # Importing tvm_ffi would import torch, where it is installed.
        ffi = Path(importlib.util.find_spec("tvm_ffi").origin).parent
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            objects = list(pool.map(lambda source: self.compile(Path(source), ffi), ext.sources))
        library = Path(self.get_ext_fullpath(ext.name))
        library.parent.mkdir(parents=True, exist_ok=True)
        subprocess.run([NVCC, "-shared", "-o", library, *objects, f"-L{ffi}/lib", "-ltvm_ffi"], check=True)

    def compile(self, source: Path, ffi: Path) -> Path:
        """Compiles one file, unless the same text was compiled before with the same flags."""
        flags = FLAGS + (HOPPER if source.stem.endswith("_hopper") else self.portable_targets)
        if source.name == "extension.cu":
            flags += [f"-DSOURCE_DIGEST=0x{digest(SOURCES)[:12]}"]
        key = digest(with_headers(source)) + " ".join(flags)
        built = Path("build/kernels", f"{source.stem}-{hashlib.sha256(key.encode()).hexdigest()[:16]}.o")
        if not built.exists():
            built.parent.mkdir(parents=True, exist_ok=True)
            partial = built.with_suffix(f".{os.getpid()}")
            subprocess.run([NVCC, *flags, "-Ikernels", f"-I{ffi}/include", "-c", source, "-o", partial], check=True)
            partial.rename(built)
        return built


class AnyPythonWheel(bdist_wheel):
    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2]


kernels = Extension("rayllm.libkernels", [str(path) for path in SOURCES if path.suffix == ".cu"])
if not NVCC:
    print("rayllm: there is no nvcc on the PATH, or RAYLLM_CPU_ONLY=1, so this install is CPU-only.", file=sys.stderr)
setup(ext_modules=[kernels] if NVCC else [], cmdclass={"build_ext": BuildKernels, "bdist_wheel": AnyPythonWheel})
