import subprocess

import boto3
import pytest
from moto.server import ThreadedMotoServer

from rayllm import LLM, SamplingParams, SetupError
from rayllm.config import EngineConfig
from rayllm.engine.checkpoint import open_checkpoint
from rayllm.engine.identity import fingerprint
from tests.checkpoints import VOCAB_SIZE, make_checkpoint
from tests.models.drive import logits_of, random_sequences
from tests.servers import command, free_port


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return make_checkpoint(tmp_path_factory.mktemp("model"))


@pytest.fixture
def s3(monkeypatch):
    for name in "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY":
        monkeypatch.setenv(name, "made-up")
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    port = free_port()
    server = ThreadedMotoServer("127.0.0.1", port, verbose=False)
    server.start()
    boto3.client("s3", "us-east-1", endpoint_url=f"http://127.0.0.1:{port}").create_bucket(Bucket="models")
    yield f"http://127.0.0.1:{port}"
    server.stop()


def write(model, uri, **extra):
    flags = [f"--{key.replace('_', '-')}={value}" for key, value in extra.items()]
    subprocess.run([*command("rayllm"), "tensorize", model, uri, *flags], check=True)
    return {"load_format": "tensorizer", "model_loader_extra_config": {"tensorizer_uri": str(uri), **extra}}


def tokens(model, **settings):
    return LLM(model, device="cpu", **settings).generate("Hello", SamplingParams(seed=0))[0].outputs[0].token_ids


def test_from_a_file_and_at_two_ranks(model, tmp_path):
    settings = write(model, tmp_path / "model.tensors")
    sequences = random_sequences(VOCAB_SIZE)
    assert tokens(model, **settings) == tokens(model)
    assert logits_of(model, sequences, ranks=2, **settings).equal(logits_of(model, sequences, ranks=2))
    (tmp_path / "model.tensors").write_bytes((tmp_path / "model.tensors").read_bytes()[:400_000])
    with pytest.raises(SetupError, match=r"model.tensors cannot be read"):
        tokens(model, **settings)


def test_encrypted_and_from_s3(model, tmp_path, s3):
    settings = write(model, "s3://models/tiny", s3_endpoint=s3, encryption_keyfile=str(tmp_path / "key"))
    assert tokens(model, **settings) == tokens(model)
    (tmp_path / "key").write_bytes(bytes(32))
    with pytest.raises(SetupError, match="key of s3://models/tiny is wrong"):
        tokens(model, **settings)


def test_an_object_that_is_overwritten_is_other_weights(model, s3):
    extra = {"tensorizer_uri": "s3://models/tiny", "s3_endpoint": s3}
    settings = EngineConfig.parse({"load_format": "tensorizer", "model_loader_extra_config": extra})

    def fingerprint_of(content):
        boto3.client("s3", "us-east-1", endpoint_url=s3).put_object(Bucket="models", Key="tiny", Body=content)
        return fingerprint(open_checkpoint(str(model), settings), settings, None)

    assert fingerprint_of(b"first") == fingerprint_of(b"first") != fingerprint_of(b"other")
