"""`rayllm tensorize`."""

import os
from contextlib import closing
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from rayllm.config import EngineConfig, TensorizerSettings


def tensorize(
    model: Annotated[str, Argument(help="A hub name or a folder.")],
    uri: Annotated[str, Argument(help="The file to write, or s3://bucket/key.")],
    encryption_keyfile: Annotated[
        Path | None, Option(help="Encrypts with this key, which is made if it is absent.")
    ] = None,
    s3_endpoint: str | None = None,
) -> None:
    """Write a model's weights in tensorizer's format, for `load_format: tensorizer`."""
    import torch

    from rayllm.engine.checkpoint import open_checkpoint
    from rayllm.engine.weights.formats import open_source
    from rayllm.engine.weights.tensorized import import_tensorizer, open_stream

    tensorizer = import_tensorizer()
    settings = EngineConfig.parse({})
    encryption = None
    with closing(open_source(open_checkpoint(model, settings), settings, torch.device("cpu"))) as source:
        if encryption_keyfile:
            if not encryption_keyfile.exists():
                encryption_keyfile.touch(mode=0o600)
                encryption_keyfile.write_bytes(os.urandom(32))
            encryption = tensorizer.EncryptionParams(encryption_keyfile.read_bytes())
        stream = open_stream(uri, "wb+", TensorizerSettings(s3_endpoint=s3_endpoint))
        with closing(tensorizer.TensorSerializer(stream, encryption=encryption)) as serializer:
            serializer.write_state_dict({name: source.get(name, (), None) for name in source.names})
    print(f"Wrote {uri}")
