"""One real `serve run` for all these tests: the project's config, with more models and a key."""

import httpx
import openai
import pytest

from tests.checkpoints import make_checkpoint
from tests.references import make_adapter
from tests.servers import GPT2, serve_run, write_config

KEY = "a-key-for-the-tests"


@pytest.fixture(scope="package")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("server")


@pytest.fixture(scope="package")
def url(folder):
    tiny = make_checkpoint(folder / "tiny", max_position_embeddings=32768)
    make_adapter(folder / "tuned", tiny)
    make_adapter(folder / "too-wide", tiny, r=64)

    def edit(args):
        args |= {"api_keys_env": "KEYS", "cors_origins": ["http://localhost:3000"]}
        short = {"max_model_len": 128, "max_num_batched_tokens": 32}
        args["models"] += [
            {"model": GPT2, "name": "gpt2", "aliases": ["small"], "engine": short},
            {
                "model": str(tiny),
                "name": "a/tiny",
                "adapters": {name: str(folder / name) for name in ("tuned", "too-wide")},
            },
        ]
        for model in args["models"]:
            model.setdefault("engine", {})["device"] = "cpu"

    config, url = write_config(folder, "rag.yaml", edit)
    with serve_run(config, url, folder, KEYS=KEY):
        yield url


@pytest.fixture(scope="package")
def key():
    return KEY


@pytest.fixture(scope="package")
def client(url):
    return openai.OpenAI(base_url=f"{url}/v1", api_key=KEY, max_retries=0)


@pytest.fixture(scope="package")
def http(url):
    with httpx.Client(base_url=url, headers={"Authorization": f"Bearer {KEY}"}, timeout=120) as session:
        yield session
