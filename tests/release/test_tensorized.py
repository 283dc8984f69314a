"""Files and keys that `rayllm tensorize` 0.1.0 wrote still load. Never write them again with a later version.

They were made from the checkpoint beside them, and gzipped since tensorizer pads a file with 256 KiB of zeros.
"""

import gzip
import shutil
from pathlib import Path

import pytest

from rayllm import LLM, SamplingParams
from tests.references import logprobs_of, model_of

SOURCE = Path(__file__).with_name("tensorized")
PROMPT = list(range(31))


@pytest.mark.parametrize("name", ["plain", "encrypted"])
def test_the_weights_are_those_of_the_checkpoint(tmp_path, name):
    shutil.copy(SOURCE / "config.json", tmp_path)
    (tmp_path / "model.tensors").write_bytes(gzip.decompress((SOURCE / f"{name}.tensors.gz").read_bytes()))
    key = {"encryption_keyfile": str(SOURCE / "encrypted.key")} if name == "encrypted" else {}
    llm = LLM(
        tmp_path,
        device="cpu",
        skip_tokenizer_init=True,
        max_logprobs=32,
        load_format="tensorizer",
        model_loader_extra_config=key,
    )
    (output,) = llm.generate([PROMPT], SamplingParams(max_tokens=0, prompt_logprobs=32))
    found = [position[token].logprob for position in output.prompt_logprobs[1:] for token in range(32)]
    assert found == pytest.approx(logprobs_of(model_of(SOURCE), PROMPT)[:-1].flatten().tolist(), abs=1e-5)
