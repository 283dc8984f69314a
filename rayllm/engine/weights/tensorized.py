"""Files that CoreWeave's tensorizer wrote: local or in S3, plain or encrypted."""

import os
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from rayllm.config import TensorizerSettings
from rayllm.engine.download import is_uri
from rayllm.engine.files import refuse_lfs_pointer
from rayllm.engine.weights.source import Source
from rayllm.errors import SetupError


class Tensorized(Source):
    """Holds the whole file in host memory until the load ends: tensorizer reads lazily only in order."""

    def __init__(self, uri: str, settings: TensorizerSettings) -> None:
        tensorizer = import_tensorizer()
        self.uri = uri
        self.key_error = tensorizer.CryptographyError
        keyfile = settings.encryption_keyfile
        for path in map(Path, filter(None, [None if is_uri(uri) else uri, keyfile])):
            if not path.is_file():
                raise SetupError(f"There is no file {path.absolute()}. Check model_loader_extra_config.")
            refuse_lfs_pointer(path)
        try:
            key = tensorizer.DecryptionParams.from_key(Path(keyfile).read_bytes()) if keyfile else None
            self.file: Any = tensorizer.TensorDeserializer(
                open_stream(uri, "rb", settings), device="cpu", encryption=key
            )
        except Exception as error:  # it raises many kinds, none of them its own
            raise self.refusal(error) from error

    @property
    def names(self) -> Collection[str]:
        return list(self.file.keys())

    @property
    def nbytes(self) -> int:
        return self.file.total_tensor_bytes

    def get(self, name: str, shape: tuple[int, ...], dtype: torch.dtype | None) -> Tensor | None:
        if name not in self.file:
            return None
        try:
            tensor: Tensor = self.file[name].detach()
        except Exception as error:
            raise self.refusal(error) from error
        return tensor

    def refusal(self, error: Exception) -> SetupError:
        if isinstance(error, self.key_error):
            return SetupError(
                f"The encryption key of {self.uri} is wrong or missing: check encryption_keyfile. ({error})"
            )
        return SetupError(f"{self.uri} cannot be read by tensorizer; it may be truncated. ({error})")

    def close(self) -> None:
        self.file.close()


def import_tensorizer() -> Any:
    try:
        import tensorizer
    except ImportError:
        raise SetupError("tensorizer is not installed. Run: pip install 'rayllm[tensorizer]'") from None
    return tensorizer


def read_etag(uri: str, settings: TensorizerSettings) -> str | None:
    """S3 changes it whenever the object's content changes."""
    try:
        with open_stream(uri, "rb", settings) as stream:
            return stream.response_headers["ETag"]
    except OSError as error:
        raise SetupError(f"{uri} cannot be read by tensorizer. ({error})") from error


def open_stream(uri: str, mode: str, settings: TensorizerSettings) -> Any:
    # Left to itself, tensorizer would ask CoreWeave's storage.
    endpoint = settings.s3_endpoint or os.environ.get("AWS_ENDPOINT_URL", "https://s3.amazonaws.com")
    return import_tensorizer().stream_io.open_stream(
        uri,
        mode,
        s3_access_key_id=os.environ.get("AWS_ACCESS_KEY_ID"),
        s3_secret_access_key=os.environ.get("AWS_SECRET_ACCESS_KEY"),
        s3_endpoint=endpoint,
        force_http=endpoint.startswith("http://"),
    )
