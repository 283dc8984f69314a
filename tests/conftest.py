import gc
from pathlib import Path

import pytest

from rayllm.deployments.cluster.local import stay_on_loopback

stay_on_loopback()  # before any test's module imports Ray
gc.set_threshold(50_000)  # at the default, collections take a fifth of the time of importing the tests

FOLDERS_WITHOUT_RAY = (
    "api",
    "batch",
    "chat",
    "engine",
    "examples",
    "images",
    "models",
    "ops",
    "pooling",
    "release",
    "scheduling",
)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Tests that may start Ray or use the GPU run one at a time. A second process takes the others, file by file."""
    for item in items:
        folder = item.path.relative_to(Path(__file__).parent).parts[0]
        is_light = folder in FOLDERS_WITHOUT_RAY and not item.get_closest_marker("gpu")
        item.add_marker(pytest.mark.xdist_group(item.path.stem if is_light else "heavy"))


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a GPU")
