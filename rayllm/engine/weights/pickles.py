"""Files that `torch.save` wrote."""

import pickle
import zipfile
from collections.abc import Sequence
from pathlib import Path

import torch

from rayllm.engine.weights.source import Tensors
from rayllm.errors import SetupError


class Pickles(Tensors):
    def __init__(self, paths: Sequence[Path]) -> None:
        super().__init__()
        for path in paths:
            try:
                # With `weights_only`, nothing in the file runs. The oldest files cannot be mapped.
                saved = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
                self.tensors |= {name: value for name, value in saved.items() if torch.is_tensor(value)}
            except (pickle.UnpicklingError, RuntimeError, EOFError, AttributeError, OSError) as error:
                raise SetupError(
                    f"{path} is truncated or damaged, or holds more than tensors. No code in it may run."
                ) from error
