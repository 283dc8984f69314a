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
        ("m --runner draft", "^--runner is refused: .*speculative_config"),
        ("m --task transcription", "^--task is refused: .*no other task"),
        ("m --cpu-offload-gb 0.5", "^--cpu-offload-gb is refused: .*fp8"),
        ("m --mm-processor-kwargs.max-pixels 9 --mm-processor-kwargs.fps 1", "^--mm-processor-kwargs is refused: "),
        ("m --mm-processor-kwargs.do-resize false", "^--mm-processor-kwargs is refused: .*Scale them down"),
        ("m --structured-outputs-config.disable-any-whitespace true", "^--structured-outputs-config is refused: "),
        ("m --structured-outputs-config {", "^--structured-outputs-config must be JSON"),
        ("m --config absent.yaml", "^absent.yaml cannot be read"),
    ],
)
def test_an_error_speaks_of_flags_and_names_them_all(serve, line, message):
    with pytest.raises(SetupError, match=message):
        serve(line)


@pytest.mark.parametrize(
    "flag",
    [
        "--runner pooling",
        "--task embed",
        "--cpu-offload-gb 0",
        "--mm-processor-kwargs.fps 2",
        """--structured-outputs-config '{"backend": "xgrammar", "enable_in_reasoning": false}'""",
    ],
)
def test_a_harmless_value_gets_one_line(serve, flag):
    config, output = serve(f"m {flag}")
    (line,) = output.splitlines()
    assert config == serve("m")[0] and line.startswith(f"{flag.split()[0].partition('.')[0]} is ignored: ")


def test_a_keyword_is_ignored_or_refused_by_its_value_too(caplog):
    assert EngineConfig.parse({"runner": "pooling", "cpu_offload_gb": 0.0}) == EngineConfig.parse({})
    assert [message.split()[0] for message in caplog.messages] == ["runner", "cpu_offload_gb"]
    with pytest.raises(SetupError, match="mm_processor_kwargs is refused: "):
        EngineConfig.parse({"mm_processor_kwargs": {"max_pixels": 9}})


FLAGS_FILE = """
model: org/model
port: 8001
served-model-name: [1.10, second]
api_key: 007
max_model_len: 32k
seed:
enforce-eager: true
enable-prefix-caching: false
allow-anonymous: false
allowed-origins: ["*"]
allowed-media-domains: [a.internal, b.internal]
lora-modules: [sql=/a/sql, {name: sea, path: /a/sea}]
speculative-config: {method: ngram, num_speculative_tokens: 2}
hf-overrides.rope_parameters.factor: 4.0
"""


def test_a_file_of_flags_is_its_command_line(serve, tmp_path):
    (tmp_path / "flags.yaml").write_text(FLAGS_FILE)
    config, _ = serve(f"--config {tmp_path}/flags.yaml")
    same, _ = serve("""org/model --port 8001 --served-model-name 1.10 second --api-key 007 --max-model-len 32k
        --enforce-eager --no-enable-prefix-caching --allowed-origins '["*"]' --lora-modules sql=/a/sql sea=/a/sea
        --allowed-media-domains a.internal b.internal --hf-overrides.rope_parameters.factor 4.0
        --speculative-config '{"method": "ngram", "num_speculative_tokens": 2}'""")
    assert config == same and model_of(config).engine.allowed_media_domains == ["a.internal", "b.internal"]


@pytest.mark.parametrize("named", ["org/other", "--model org/other"])
def test_the_command_line_wins_over_the_file(serve, tmp_path, named):
    (tmp_path / "flags.yaml").write_text(FLAGS_FILE + "cpu-offload-gb: 8")
    config, _ = serve(f"""{named} --port 8002 --name mine --no-enforce-eager --config={tmp_path}/flags.yaml
        --api-key new --cpu-offload-gb 0 --speculative-config.num-speculative-tokens 3""")
    model = model_of(config)
    assert (model.model, model.name, model.aliases) == ("org/other", "mine", [])
    assert config["http_options"]["port"] == 8002 and config["applications"][0]["args"]["api_keys"] == [hash_key("new")]
    assert (model.engine.enforce_eager, model.engine.max_model_len) == (False, 32_000)
    assert (model.engine.speculative_model, model.engine.num_speculative_tokens) == ("ngram", 3)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("max-model-length: 5", r"flags\.yaml: Unknown flag --max-model-length\. Did you mean --max-model-len"),
        ("enforce-eager: 2", "enforce-eager takes true or false"),
        ("hf-token: true", "hf-token takes a value"),
        ("config: other.yaml", "cannot name another"),
        ("port: 1\nport: 2", "line 2.*repeated"),
        ("- --port", "must map flags to their values"),
        ("applications: []", "is a Ray Serve config"),
    ],
)
def test_a_bad_file_of_flags(serve, tmp_path, text, message):
    (tmp_path / "flags.yaml").write_text(text)
    with pytest.raises(SetupError, match=message):
        serve(f"m --config {tmp_path}/flags.yaml")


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
