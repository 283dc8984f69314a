"""`rayllm doctor`."""

import os
import platform
import shutil
import subprocess
from importlib import metadata

from rayllm import __version__
from rayllm.errors import SetupError

PACKAGES = (
    "torch",
    "ray",
    "transformers",
    "tokenizers",
    "llguidance",
    "apache-tvm-ffi",
    "cupy-cuda12x",
    "cupy-cuda13x",
)


def doctor() -> None:
    """Print what a bug report needs. It holds no keys, tokens, paths or host names."""
    import torch

    from rayllm.engine.ops.common.extension import describe_extension

    gpus = [torch.cuda.get_device_properties(index) for index in range(torch.cuda.device_count())]
    facts = {
        "rayllm": __version__,
        "Python": platform.python_version(),
        "System": f"{platform.system()} {platform.machine()}, {os.cpu_count()} CPUs",
        **{name: version_of(name) for name in PACKAGES},
        "CUDA of torch": torch.version.cuda or "none",
        "Driver": driver(),
        "GPUs": "; ".join(f"{gpu.name}, {gpu.total_memory / 2**30:.0f} GiB, {gpu.major}.{gpu.minor}" for gpu in gpus)
        or "none",
        "NCCL": nccl(),
        "Extension": describe_extension(),
    }
    for name, fact in facts.items():
        print(f"{name + ':':16}{fact}")


def version_of(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"


def driver() -> str:
    if not shutil.which("nvidia-smi"):
        return "none"
    query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader", "--id=0"]
    return subprocess.run(query, capture_output=True, text=True, timeout=30).stdout.strip() or "not answering"


def nccl() -> str:
    from rayllm.engine.worker.collectives import load_nccl

    try:
        return str(load_nccl().get_version())
    except SetupError:
        return "does not load; only several ranks on GPUs need it, from the extra cuda12 or cuda13"
