import gc

import psutil
import pytest


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a GPU")


def pytest_runtest_logfinish():
    """A dropped engine holds its weights until a full collection, which Python seldom makes."""
    if psutil.Process().memory_info().rss > 4 * 2**30:
        gc.collect()
