"""The project's own configs, and configs as people save them."""

import json
import re
from importlib.resources import files

import jsonschema
import pytest
import yaml
from typer.testing import CliRunner

from benchmarks.shapes import GEMMA3_27B, LLAMA_8B
from docs.make_configuration import render
from rayllm import SetupError
from rayllm.cli import app
from rayllm.cli.config_file import read_config
from rayllm.deployments.cluster.proxy import HAPROXY
from rayllm.deployments.executor.placement import place
from rayllm.deployments.serve_config import check_config
from rayllm.deployments.settings import ModelSettings
from tests.chat.templates import OTHERS, TEMPLATES, tokenizer_for
from tests.servers import ROOT

LLAMA3 = (ROOT / "configs/llama3.yaml").read_text()


def checked(folder, text):
    (folder / "config.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
    return check_config(read_config(folder / "config.yaml"))


@pytest.mark.parametrize(
    "path", [*sorted(ROOT.glob("configs/*.yaml")), ROOT / "deploy/aws-serve.yaml"], ids=lambda path: path.name
)
def test_every_config_is_valid(path):
    assert check_config(config := read_config(path))["llm"].models
    assert config["controller_options"]["runtime_env"]["env_vars"] == HAPROXY


def test_the_70b_model_takes_four_gpus_of_one_node():
    (model,) = check_config(read_config(ROOT / "configs/llama3-70b.yaml"))["llm"].models
    assert place(model, cluster_has_gpus=False).bundles == [{"CPU": 0.5, "GPU": 4}]


def test_stages_fractions_and_kinds_of_gpu():
    model = {
        "model": "m",
        "engine": {"pipeline_parallel_size": 2},
        "resources": {"num_gpus": 0.5, "accelerator_type": "H100"},
    }
    placement = place(ModelSettings.parse(model), cluster_has_gpus=False)
    assert placement.bundles == [{"CPU": cpus, "GPU": 0.5, "accelerator_type:H100": 0.001} for cpus in (0.2, 0.1)]
    assert placement.engine.gpu_memory_utilization == 0.46


@pytest.mark.parametrize(
    ("engine", "served", "tokens"),
    [
        ({}, True, 2048),
        ({"max_num_batched_tokens": 9000}, True, 9000),
        ({"device": "cpu"}, True, None),
        ({}, False, None),
    ],
)
def test_a_server_on_a_gpu_takes_shorter_steps_unless_told_otherwise(engine, served, tokens):
    model = ModelSettings.parse({"model": "m", "engine": engine})
    assert place(model, cluster_has_gpus=True, served=served).engine.max_num_batched_tokens == tokens


def test_the_cluster_files():
    schema = json.loads(files("ray").joinpath("autoscaler/ray-schema.json").read_text())
    jsonschema.validate(read_config(ROOT / "deploy/aws-cluster.yaml"), schema)
    service = read_config(ROOT / "deploy/rayservice.yaml")["spec"]
    config = yaml.safe_load(service["serveConfigV2"])
    assert check_config(config)["llm"].ingress_resources.keys() == {"head"}
    assert config["controller_options"]["runtime_env"]["env_vars"] == HAPROXY
    assert "--api-keys-env" in (ROOT / "Dockerfile").read_text().partition("CMD")[2]


@pytest.mark.parametrize(
    "saved",
    [
        LLAMA3.encode("utf-8-sig"),
        LLAMA3.encode("utf-16"),
        LLAMA3.replace("\n", "\r\n"),
        re.sub(r": (\d+)([,}])", r': "\1"\2', LLAMA3),
    ],
    ids=["byte-order mark", "UTF-16", "CRLF", "quoted numbers"],
)
def test_as_people_save_them(tmp_path, saved):
    assert checked(tmp_path, saved) == checked(tmp_path, LLAMA3)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("          name:", "\tname:", "line 19, column 1.*not tabs"),
        ("name: llm", "name:\N{NO-BREAK SPACE}llm", "line 14.*no-break spaces"),
        ("max_replicas", "max_replica", r"models\[0\].autoscaling.max_replica. Did you mean max_replicas"),
        (
            "max_model_len",
            "min_replicas",
            r"models\[0\].engine.min_replicas. It belongs at models.autoscaling.min_replicas",
        ),
        ("http_options", "http_option", "Did you mean http_options"),
        ("route_prefix", "routeprefix", r"applications\[0\].routeprefix"),
        ("          name: llama3", "          name: a\n          name: b", "line 20.*'name' is repeated"),
        (
            "      models:",
            "      models:\n        - {model: other, name: llama3}",
            r"models\[1\] repeats the name 'llama3'",
        ),
        ("    args:", "    deployments: [Ingress]\n    args:", "`deployments` must be a mapping"),
        ("http_options", "[a, b]: 1\nhttp_options", "line 2.*unhashable key"),
        (
            "    args:",
            "    deployments: [{name: nosuch}]\n    args:",
            "'nosuch'. The deployments are Ingress, Model-llama3",
        ),
        (
            "          name:",
            "          resources: {accelerator_type: A10g}\n          name:",
            "Ray spells A10g as A10G",
        ),
        ("host: 127.0.0.1, ", "", "listen on 0.0.0.0 with no API key.*api_keys_env.*allow_anonymous"),
        ("      models:", "      api_keys: [a-secret]\n      models:", "^(?!.*a-secret).*write each key as sha256:HEX"),
        ("port: 8000", "ssl_certfile: a, ssl_keyfile: b", "HAProxy mode has no TLS"),
        ("16384", "many", r"models\[0\].engine.max_model_len.*integer"),
    ],
)
def test_a_mistake_is_told_with_its_place(tmp_path, old, new, message):
    with pytest.raises(SetupError, match=message):
        checked(tmp_path, LLAMA3.replace(old, new))


def test_http_options_that_are_no_mapping(tmp_path):
    (tmp_path / "config.yaml").write_text(re.sub("http_options.*", "http_options: 8000", LLAMA3))
    refusal = CliRunner().invoke(app, ["serve", str(tmp_path / "config.yaml")]).exception
    assert isinstance(refusal, SetupError) and "http_options must be a mapping" in str(refusal)


def test_the_check_command(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_8B))
    path = tmp_path / "config.yaml"
    path.write_text(
        LLAMA3.replace("meta-llama/Llama-3.1-8B-Instruct", str(tmp_path)).replace("max_replicas: 4", "max_replicas: 3")
    )
    output = CliRunner().invoke(app, ["check", str(path)]).output
    assert "weights: 14.97 GiB" in output and "about 459," in output and "1 to 3, for 1 to 3 replicas" in output
    assert "max_model_len is 16,384" in str(CliRunner().invoke(app, ["check", str(path), "--gpu-memory=20"]).exception)


def test_gemma_3s_windows_leave_room_for_over_four_times_the_sequences(tmp_path):
    def contexts(**changes):
        (tmp_path / "config.json").write_text(json.dumps(GEMMA3_27B | changes))
        path = tmp_path / "config.yaml"
        path.write_text(LLAMA3.replace("meta-llama/Llama-3.1-8B-Instruct", str(tmp_path)).replace("16384", "32768"))
        output = CliRunner().invoke(app, ["check", str(path), "--gpu-memory=140"]).output
        return int(re.search(r"(\d+) contexts", output)[1])

    assert contexts() > 4 * contexts(sliding_window=32768) > 0


@pytest.mark.parametrize(("kind", "expected"), [("L40S", "GPUs of 45 GiB"), ("X1", "X1 is none of A10, A10G")])
def test_the_check_command_sizes_for_the_kind_of_gpu(tmp_path, kind, expected):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_8B))
    model = f"{tmp_path}\n          resources: {{accelerator_type: {kind}}}"
    (path := tmp_path / "config.yaml").write_text(LLAMA3.replace("meta-llama/Llama-3.1-8B-Instruct", model))
    result = CliRunner().invoke(app, ["check", str(path)])
    assert expected in f"{result.output} {result.exception}" and "deployment Model-llama3" in result.output


@pytest.mark.parametrize("way_out", ["allow_anonymous: true", "api_keys_file: keys.yaml"])
def test_the_two_ways_to_listen_on_every_interface(tmp_path, way_out):
    assert checked(tmp_path, LLAMA3.replace("127.0.0.1", "0.0.0.0").replace("    args:", f"    args:\n      {way_out}"))


def test_the_doctor_command_shows_no_secret(monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_secret")
    output = CliRunner().invoke(app, ["doctor"]).output
    assert all(fact in output for fact in ("torch:", "Driver:", "NCCL:", "Extension:"))
    assert "hf_secret" not in output and str(ROOT) not in output


def test_the_manual_lists_the_settings_as_they_are():
    assert (ROOT / "docs/configuration.md").read_text() == render(), "run: python -m docs.make_configuration"


@pytest.mark.parametrize(("name", "line"), [("xml", "<function=NAME>"), ("unreadable", "warning: its chat template")])
def test_the_check_command_reports_the_format_of_tool_calls(tmp_path, name, line):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_8B))
    tokenizer_for((TEMPLATES | OTHERS)[name]).save_pretrained(tmp_path)
    path = tmp_path / "config.yaml"
    path.write_text(LLAMA3.replace("meta-llama/Llama-3.1-8B-Instruct", str(tmp_path)))
    assert line in CliRunner().invoke(app, ["check", str(path)]).output.partition("tools:")[2]
