"""Where a model's files come from, and what is said when they do not come. Every server here is a local stand-in."""

import json
import logging
import multiprocessing
import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from hashlib import sha256
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlsplit

import boto3
import pytest
from huggingface_hub import constants
from moto.server import ThreadedMotoServer
from typer.testing import CliRunner

from rayllm import LLM, LoRARequest, RequestError, SamplingParams, SetupError, UnknownModelError
from rayllm.batch.runner import BatchModel
from rayllm.cli import app
from rayllm.engine import storage
from rayllm.engine.adapters import FILES, digest_of, open_adapter, open_adapter_in
from rayllm.engine.download import fetch
from tests.checkpoints import CHAT_TEMPLATE, edit_config
from tests.references import make_adapter
from tests.servers import free_port

POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 1234567\n"
SMALL = {"device": "cpu", "num_gpu_blocks_override": 16}


@contextmanager
def serving(answer, in_process=False):
    """`answer(path, query, headers)` gives a status, more headers, and bytes or JSON.

    In this process, it can answer only a client that lets go of the GIL while it waits.
    """

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            url = urlsplit(self.path)
            status, headers, body = answer(unquote(url.path), dict(parse_qsl(url.query)), self.headers)
            body = body if isinstance(body, bytes) else json.dumps(body).encode()
            self.send_response(status)
            for name, value in (headers | {"Content-Length": len(body)}).items():
                self.send_header(name, str(value))
            self.end_headers()
            with suppress(ConnectionError):
                self.wfile.write(body if self.command == "GET" else b"")

        do_HEAD = do_GET

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        kind = threading.Thread if in_process else multiprocessing.get_context("fork").Process
        (runner := kind(target=server.serve_forever, args=[0.01])).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown() if in_process else runner.kill()
            runner.join()


def tokens(llm, **options):
    return llm.generate("Hello", SamplingParams(seed=0, max_tokens=6), **options)[0].outputs[0].token_ids


@pytest.mark.parametrize(
    ("status", "headers", "message"),
    [
        (404, {"X-Error-Code": "RepoNotFound"}, "HTTP 404 for org/model at revision v2. There is no such model"),
        (404, {"X-Error-Code": "RevisionNotFound"}, "HTTP 404 for org/model at revision v2. It has no such revision"),
        (403, {"X-Error-Code": "GatedRepo"}, "HTTP 403 for org/model at revision v2. It is gated"),
        (403, {"X-Error-Message": "Not mirrored"}, r"HTTP 403 \(Not mirrored\) for org/model.*gated or private"),
        (404, {}, "HTTP 404 for org/model at revision v2. Check the name and the revision"),
    ],
)
def test_a_refusal_by_the_hub_has_its_status_and_the_revision(tmp_path, monkeypatch, status, headers, message):
    def answer(path, query, given):
        return status if given["Authorization"] == "Bearer hf_mine" else 400, headers, b""

    monkeypatch.chdir(tmp_path)
    with serving(answer) as url:
        monkeypatch.setattr(constants, "ENDPOINT", url)
        with pytest.raises(SetupError, match=f"There is no folder {tmp_path}/org/model, and .*{message}"):
            LLM("org/model", revision="v2", download_dir=tmp_path, hf_token="hf_mine")


def test_a_name_that_is_nowhere_says_where_it_was_looked_for(tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    for model, settings, message in [
        ("models/mine", {}, f"no folder {tmp_path}/models/mine, and the cache lacks .* HF_HUB_OFFLINE"),
        ("./a/b/c", {}, f"no folder {tmp_path}/a/b/c, and './a/b/c' cannot be the name"),
        (tiny / "model.safetensors", {}, "model.safetensors is a file. Name the folder"),
        ("https://example.invalid/org/model", {}, "must begin with s3://"),
        (tiny, {"chat_template": "t.jinja"}, f"{tmp_path}/t.jinja"),
        (tiny, {"load_format": "tensorizer", "model_loader_extra_config": {"tensorizer_uri": "w"}}, f"{tmp_path}/w"),
    ]:
        with pytest.raises(SetupError, match=message):
            LLM(model, **SMALL, **settings)


def test_paths_may_begin_with_a_tilde(tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "model").symlink_to(tiny)
    (tmp_path / "t.jinja").write_text("Hear: " + CHAT_TEMPLATE)
    scales = {"kv_cache": {"dtype": "float8_e4m3fn", "scaling_factor": {"0": {"0": 1.0, "1": 1.0}}}}
    (tmp_path / "scales.json").write_text(json.dumps(scales))
    paths = {"tokenizer": "~/model", "chat_template": "~/t.jinja", "quantization_param_path": "~/scales.json"}
    llm = LLM("~/model", kv_cache_dtype="fp8", **paths, **SMALL)
    assert llm.chat([{"role": "user", "content": "a"}])[0].prompt.startswith("Hear: ")


@pytest.mark.parametrize(
    ("name", "load_format"),
    [
        ("model.safetensors", "auto"),
        ("pytorch_model.bin", "pt"),
        ("model.tensors", "tensorizer"),
        ("tokenizer.json", "auto"),
    ],
)
def test_a_git_lfs_pointer_is_called_that(tiny, tmp_path, name, load_format):
    (shutil.copytree(tiny, tmp_path / "model") / name).write_text(POINTER)
    with pytest.raises(SetupError, match=f"{name} is a Git LFS pointer.*git lfs pull"):
        LLM(tmp_path / "model", load_format=load_format, **SMALL)


def test_a_number_in_quotes_is_named(tiny, tmp_path):
    edit_config(shutil.copytree(tiny, tmp_path / "model"), file="tokenizer_config.json", model_max_length="256")
    with pytest.raises(SetupError, match=r"`model_max_length` is '256'.*without quotes"):
        LLM(tmp_path / "model", **SMALL)


def test_a_git_lfs_pointer_as_an_adapter(cpu_llm, tmp_path):
    (tmp_path / "adapter_config.json").write_text("{}")
    (tmp_path / "adapter_model.safetensors").write_text(POINTER)
    with pytest.raises(RequestError, match="Git LFS pointer"):
        tokens(cpu_llm, lora_request=LoRARequest("a", 1, tmp_path))


def read_all(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def private_adapter(tiny, tmp_path, monkeypatch):
    """The folder of an adapter that a stand-in for the hub gives as org/private, and only for the token hf_mine."""
    make_adapter(folder := tmp_path / "remote", tiny)
    (folder / "generation_config.json").write_text('{"top_k": 7}')
    files, commit = read_all(folder), "a" * 40

    def answer(path, query, headers):
        if headers["Authorization"] != "Bearer hf_mine":
            return 401, {"X-Error-Code": "RepoNotFound"}, b""
        if "/tree/" in path:
            listed = files.items()
            return 200, {}, [{"type": "file", "path": name, "size": len(data), "oid": commit} for name, data in listed]
        if path.startswith("/api/"):
            return 200, {}, {"id": "org/private", "sha": commit, "siblings": [{"rfilename": name} for name in files]}
        data = files[path.rpartition("/")[2]]
        return 200, {"X-Repo-Commit": commit, "ETag": sha256(data).hexdigest()}, data

    with serving(answer) as url:
        monkeypatch.delenv("HF_TOKEN", raising=False)
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}")
        yield folder


def test_hf_token_fetches_an_adapter_and_reaches_no_log(tiny, private_adapter, tmp_path, caplog, capfd):
    caplog.set_level(logging.DEBUG)
    settings = {"enable_lora": True, "download_dir": tmp_path / "cache", **SMALL}
    private = LoRARequest("a", 1, "org/private")
    with pytest.raises(RequestError, match="HTTP 401") as refused:
        tokens(LLM(tiny, hf_token="hf_wrong", **settings), lora_request=private)
    llm = LLM(tiny, hf_token="hf_mine", **settings)
    local = LoRARequest("b", 2, private_adapter)
    params = SamplingParams(temperature=0, max_tokens=1, logprobs=0)
    outputs = llm.generate(["Hello"] * 3, params, lora_request=[private, local, None])
    from_hub, from_folder, base = (output.outputs[0].cumulative_logprob for output in outputs)
    assert from_hub == pytest.approx(from_folder, abs=1e-5) and from_hub != pytest.approx(base, abs=1e-4)
    said = "".join([caplog.text, str(refused.value), *capfd.readouterr()])
    assert "hf_mine" not in said and "hf_wrong" not in said


def test_hf_token_fetches_the_adapter_and_the_sampling_defaults_of_a_batch(tiny, private_adapter, tmp_path):
    body = {"model": "mine", "prompt": "Hello", "max_tokens": 2}
    (tmp_path / "in").write_text(json.dumps({"custom_id": "0", "url": "/v1/completions", "body": body}))
    line = f"""batch {tiny} -i {tmp_path}/in -o {tmp_path}/out --device cpu --num-gpu-blocks-override 16
        --lora-modules mine=org/private --generation-config org/private --hf-token hf_mine --download-dir {tmp_path}"""
    output = CliRunner().invoke(app, line.split(), catch_exceptions=False).output
    assert json.loads((tmp_path / "out").read_text())["response"]["status_code"] == 200 and "hf_mine" not in output


def use_s3_at(url, monkeypatch):
    for name in "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY":
        monkeypatch.setenv(name, "made-up")
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("AWS_DEFAULT_REGION", "us-east-1")
    monkeypatch.delenv("AWS_ENDPOINT_URL_S3", raising=False)
    monkeypatch.setenv("AWS_ENDPOINT_URL", url)


@contextmanager
def s3(folder, monkeypatch):
    """Each stand-in serves the folder as org/tiny, and gives a function to call after the folder has changed."""
    server = ThreadedMotoServer("127.0.0.1", port := free_port(), verbose=False)
    server.start()
    use_s3_at(f"http://127.0.0.1:{port}", monkeypatch)
    bucket = boto3.resource("s3", endpoint_url=f"http://127.0.0.1:{port}").create_bucket(Bucket="org")

    def publish():
        bucket.objects.delete()
        for name, data in read_all(folder).items():
            bucket.put_object(Key=f"tiny/{name}", Body=data)

    try:
        yield publish
    finally:
        server.stop()


@contextmanager
def gs(folder, monkeypatch, in_process=False):
    """The part of Google's JSON API that reads."""

    def describe(key, data):
        generation = int.from_bytes(sha256(data).digest()[:6])
        return {"bucket": "org", "name": key, "size": str(len(data)), "generation": str(generation)}

    def answer(path, query, headers):
        objects = {f"tiny/{name}": data for name, data in read_all(folder).items()}
        if path == "/storage/v1/b/org/o":
            listed = (key for key in objects if key.startswith(query["prefix"]))
            depth = query["prefix"].count("/")
            items = [
                describe(key, objects[key]) for key in listed if "delimiter" not in query or key.count("/") == depth
            ]
            return 200, {}, {"items": items}
        if (key := path.removeprefix("/storage/v1/b/org/o/")) not in objects:
            return 404, {}, {"error": {"code": 404, "message": "Not Found"}}
        if query.get("alt") != "media":
            return 200, {}, describe(key, objects[key])
        first, _, last = headers.get("Range", "bytes=0-").removeprefix("bytes=").partition("-")
        return 206, {}, objects[key][int(first) : int(last) + 1 if last else None]

    with serving(answer, in_process) as url:
        monkeypatch.setenv("STORAGE_EMULATOR_HOST", url)
        yield lambda: None


@contextmanager
def modelscope(folder, monkeypatch):
    """The two routes that ModelScope's client downloads by."""

    def answer(path, query, headers):
        if path == "/api/v1/models/org/tiny/repo/files":
            entries = [
                {"Path": name, "Type": "blob", "Size": len(data), "Sha256": sha256(data).hexdigest()}
                for name, data in read_all(folder).items()
            ]
            return 200, {}, {"Code": 200, "Data": {"Files": entries}}
        if path == "/api/v1/models/org/tiny/repo":
            return 200, {}, (folder / query["FilePath"]).read_bytes()
        return 404, {}, {"Code": 404, "Message": "Not Found"}

    with serving(answer) as url:
        monkeypatch.setenv("MODELSCOPE_ENDPOINT", url)
        yield lambda: None


def test_a_slow_request_to_s3_holds_up_no_other(tmp_path, monkeypatch):
    asked, answered = threading.Event(), threading.Event()

    def answer(path, query, headers):
        if query["prefix"] == "slow/":
            asked.set()
            answered.wait()
        return (
            200,
            {},
            b"<ListBucketResult><Contents><Key>%ba</Key></Contents></ListBucketResult>" % query["prefix"].encode(),
        )

    with serving(answer, in_process=True) as url, ThreadPoolExecutor() as threads:
        use_s3_at(url, monkeypatch)
        monkeypatch.setattr(storage, "S3_SILENCE_S", 5)
        slow = threads.submit(fetch, "s3://org/slow", [], None, str(tmp_path))
        try:
            assert asked.wait(60) and fetch("s3://org/quick", [], None, str(tmp_path)) and not slow.done()
        finally:
            answered.set()
        assert slow.result().is_dir()


@pytest.mark.parametrize(("scheme", "stand_in"), [("s3", s3), ("gs", partial(gs, in_process=True))])
def test_an_adapter_from_a_bucket_comes_without_holding_the_gil(scheme, stand_in, tmp_path, monkeypatch):
    (remote := tmp_path / "remote").mkdir()
    (remote / FILES[0]).write_text("config")
    with stand_in(remote, monkeypatch) as publish:
        publish()
        with pytest.raises(UnknownModelError):  # its upload has only begun, which must not be remembered
            open_adapter_in(f"{scheme}://org/", "tiny", "m:tiny", str(tmp_path))
        with pytest.raises(RequestError, match=f"{scheme}://org/tiny has no adapter_model.safetensors"):
            open_adapter("a", f"{scheme}://org/tiny", str(tmp_path))
        (remote / FILES[1]).write_text("weights")
        publish()
        assert open_adapter_in(f"{scheme}://org/", "tiny", "m:tiny", str(tmp_path)).digest == digest_of(remote)
        with pytest.raises(UnknownModelError, match="'m:tin' does not exist"):
            open_adapter_in(f"{scheme}://org", "tin", "m:tin", str(tmp_path))


@pytest.mark.parametrize("stand_in", [s3, gs, modelscope])
def test_a_model_in_storage(stand_in, tiny, cpu_llm, tmp_path, monkeypatch):
    uri, downloads = f"{stand_in.__name__}://org/tiny", []
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr(storage, "PART_BYTES", 400_000)
    monkeypatch.setattr(storage, "THREADS", 2)  # so that the weights come in ranges
    assert (tiny / "model.safetensors").stat().st_size > 800_000
    for kind in storage.Bucket, storage.ModelScope:

        def download(self, file, *rest, original=kind.download):
            downloads.append(file.name)
            original(self, file, *rest)

        monkeypatch.setattr(kind, "download", download)

    def weights(_=None):
        return fetch(uri, ["*.safetensors"], None, str(tmp_path))

    remote = shutil.copytree(tiny, tmp_path / "remote")
    shutil.copytree(tiny, remote / "checkpoint-9")
    (remote / "optimizer.bin").write_text("not wanted")
    with stand_in(remote, monkeypatch) as publish:
        publish()
        with ThreadPoolExecutor(3) as ranks:
            (folder,) = set(ranks.map(weights, range(3)))
        assert downloads == ["model.safetensors"]
        assert tokens(LLM(uri + "/", download_dir=tmp_path, **SMALL)) == tokens(cpu_llm)
        assert sorted(downloads) == sorted(os.listdir(tiny))

        (remote / "model.safetensors").unlink()
        for content in b"first", b"other":  # of one size, and within one second
            (remote / "new.safetensors").write_bytes(content)
            publish()
            assert [path.read_bytes() for path in weights().glob("*.safetensors")] == [content]
        assert folder.is_relative_to(tmp_path)
        with pytest.raises(SetupError, match=f"{stand_in.__name__}://org/absent"):
            LLM(uri.replace("tiny", "absent"), download_dir=tmp_path)

        # Subfolders that the model needs. The last module has none.
        modules = [
            {"type": kind, "path": kind * (kind != "Transformer")} for kind in ("Transformer", "Pooling", "Normalize")
        ]
        files = {"modules.json": json.dumps(modules), "Pooling/config.json": '{"pooling_mode": "max"}'}
        for name, text in (files | {"additional_chat_templates/tool_use.jinja": "With tools"}).items():
            (remote / name).parent.mkdir(exist_ok=True)
            (remote / name).write_text(text)
        publish()
        with LLM(uri, download_dir=tmp_path, load_format="dummy", **SMALL) as llm:
            assert llm.llm_engine.input_processor.checkpoint.pooling.modes == ("max",)
            assert llm.get_tokenizer().chat_template["tool_use"] == "With tools"


def test_a_batch_knows_that_the_weights_in_a_bucket_were_overwritten(tiny, tmp_path, monkeypatch):
    remote = shutil.copytree(tiny, tmp_path / "remote")

    def identity(weights):
        (remote / "model.safetensors").write_bytes(weights)
        publish()
        return BatchModel.pin("s3://org/tiny", ["m"], {"download_dir": str(tmp_path)}, {}).identity

    with s3(remote, monkeypatch) as publish:
        assert identity(b"first") == identity(b"first") != identity(b"other")
