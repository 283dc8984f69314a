"""`rayllm serve` takes the command lines of vLLM's recipes. No server starts here."""

import os
import shlex

import pytest
from typer.testing import CliRunner

from rayllm import SetupError
from rayllm.api.keys import hash_key
from rayllm.cli import app
from rayllm.config import EngineConfig
from rayllm.deployments.serve_config import check_config
from rayllm.deployments.settings import AppSettings


@pytest.fixture
def serve(monkeypatch):
    """Gives the config that would be run, and what was printed."""
    configs = []
    monkeypatch.setattr("rayllm.cli.server.run_server", configs.append)
    monkeypatch.setenv("HF_TOKEN", "")

    def serve(line):
        result = CliRunner().invoke(app, ["serve", *shlex.split(line)], catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return configs.pop(), result.output

    return serve


def model_of(config):
    return check_config(config)["llm"].models[0]


def test_a_recipe(serve):
    config, output = serve("""org/model -tp 2 -pp=2 -q fp8 -dp 3 --max_model_len 32k --max-num-batched-tokens=8K
        --served-model-name first second --lora-modules sql=/a/sql '{"name": "sea", "path": "/a/sea"}'
        --enable-auto-tool-choice --tool-call-parser hermes --reasoning_parser qwen3 --trust-remote-code -O3
        -cc.cudagraph_mode=FULL --limit-mm-per-prompt.video 0 --async-scheduling --no-enable-prefix-caching
        --speculative-config '{"method": "ngram"}' --speculative-config.num-speculative-tokens 2 --seed -1
        --generation-config vllm --override-generation-config '{"temperature": 0.6}' --load-format runai_streamer
        --hf-overrides.rope_parameters.factor=4.0 --allowed-origins '["*"]' --root-path /llm --hf-token hf_mine""")
    model = model_of(config)
    assert (model.model, model.name, model.aliases) == ("org/model", "first", ["second"])
    assert model.adapters == {"sql": "/a/sql", "sea": "/a/sea"}
    assert (model.autoscaling.min_replicas, model.autoscaling.max_replicas) == (3, 3)
    assert model.engine.model_dump() == EngineConfig(
        tensor_parallel_size=2, pipeline_parallel_size=2, quantization="fp8", max_model_len=32_000,
        max_num_batched_tokens=8192, enable_prefix_caching=False, enable_lora=True, seed=-1,
        speculative_config={"method": "ngram", "num_speculative_tokens": 2}, generation_config="vllm",
        override_generation_config={"temperature": 0.6}, hf_overrides={"rope_parameters": {"factor": 4.0}},
    ).model_dump()  # fmt: skip
    assert config["applications"][0]["args"]["cors_origins"] == ["*"] and config["http_options"]["root_path"] == "/llm"
    assert os.environ["HF_TOKEN"] == "hf_mine" and "hf_mine" not in repr(config)
    notices = [line.split()[0] for line in output.splitlines() if line.startswith("--")]
    assert len(notices) == len(set(notices)) == 7 and "--tool-call-parser" in notices


def test_the_model_may_come_last_or_as_a_flag(serve):
    assert model_of(serve("--served-model-name mine org/model --max-model-len auto")[0]).model == "org/model"
    assert model_of(serve("--served-model-name mine ours --model=org/model")[0]).aliases == ["ours"]
    config, _ = serve("--api-key one two --model org/model")
    assert config["applications"][0]["args"] == {
        "api_keys": [hash_key("one"), hash_key("two")],
        "models": [{"model": "org/model"}],
    }


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (
            "m --max-model-length 5 --lora-x",
            r"length\. Did you mean --max-model-len\? Unknown flag --lora-x\.$",
        ),
        ("m --block-size 0 --dtype int8", r"^--dtype: .*bfloat16.* --block-size: .*greater than"),
        ("m --speculative-config.method medusa", r"^--speculative-config\.method: "),
        ("m --ngram-prompt-lookup-min 9", "^The flags: ngram_prompt_lookup_min must be"),
        ("m --hf-overrides {", "^--hf-overrides must be JSON"),
        ("m --lora-modules /a/sql", "takes NAME=PATH"),
        ("--port 8001", "Name one model"),
    ],
)
def test_an_error_speaks_of_flags_and_names_them_all(serve, line, message):
    with pytest.raises(SetupError, match=message):
        serve(line)


def test_the_help_cuts_no_name():
    output = CliRunner().invoke(app, ["serve", "--help"], env={"COLUMNS": "80"}).output
    assert [key for key in EngineConfig.model_fields if f"--{key.replace('_', '-')} " not in output] == []


def test_the_keys_of_ray_serve_llm_get_their_new_names():
    with pytest.raises(SetupError, match=r"llm_configs\. In rayllm that is `models`"):
        AppSettings.parse({"llm_configs": []})
    old = {"model_loading_config": {}, "engine_kwargs": {}, "deployment_config": {}, "accelerator_type": "L4"}
    with pytest.raises(SetupError, match=r"`name` \(model_id\).*is `engine`.*is `autoscaling`.*resources"):
        AppSettings.parse({"models": [old]})


def test_a_token_stays_out_of_a_config():
    with pytest.raises(SetupError, match="Set HF_TOKEN") as caught:
        AppSettings.parse({"models": [{"model": "m", "engine": {"hf_token": "hf_mine"}}]})
    assert "hf_mine" not in str(caught.value)
