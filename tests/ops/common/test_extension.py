import shutil

import pytest

from rayllm import SetupError
from rayllm.engine.ops.common import extension

load = extension.kernels.__wrapped__


def test_an_absent_library_is_reported(monkeypatch, tmp_path):
    monkeypatch.setattr(extension, "LIBRARY", tmp_path / "libkernels.so")
    with pytest.raises(SetupError, match=r"without its CUDA kernels.*nvcc"):
        load()


@pytest.mark.built
@pytest.mark.skipif(not extension.LIBRARY.exists(), reason="this install is CPU-only")
def test_a_stale_library_is_refused(monkeypatch, tmp_path):
    monkeypatch.setattr(extension, "SOURCES", shutil.copytree(extension.SOURCES, tmp_path / "kernels"))
    assert load().source_digest() == extension.source_digest()
    (extension.SOURCES / "elementwise/norm.cu").write_text("// changed")
    with pytest.raises(SetupError, match="older than their sources"):
        load()
