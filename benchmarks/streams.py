"""What the way from a replica to its clients costs, with no GPU: `python -m benchmarks.streams [CONFIG]`.

It serves the config, by default configs/llama3.yaml, with a worker that only sleeps.
"""

import asyncio
import gc
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil

from benchmarks.shapes import TINY, write_model
from benchmarks.soak import processes
from rayllm.cli.config_file import read_config
from rayllm.cli.load import Load, summarize
from rayllm.deployments.cluster.local import private_ray

ROLES = {"proxy": "ProxyActor", "ingress": "Ingress", "replica": "Model-"}


def deploy(path: Path, folder: Path) -> None:
    from rayllm.deployments.cluster import launch

    config = read_config(path)
    (application,) = config["applications"]
    application["import_path"] = "benchmarks.sleeping:build_app"
    model = application["args"]["models"][0]
    model["model"] = str(write_model(folder, TINY))
    model["engine"] = model.get("engine", {}) | {"max_num_seqs": 1024, "max_model_len": 1024}
    names = launch.deploy(config)
    while launch.not_ready(names):
        time.sleep(1)
    gc.freeze()  # or this process's own collections would count as gaps


def measure(streams: int) -> None:
    watched = {role: processes(mark)[0] for role, mark in ROLES.items()} | {"client": psutil.Process()}
    before = {role: sum(process.cpu_times()[:2]) for role, process in watched.items()}
    load = Load("http://127.0.0.1:8000/v1", None, input_tokens=512, output_tokens=256)
    result = summarize(asyncio.run(load.run(None, max(6, 3 * streams), streams, None)))
    assert not result["errors"], result["errors"]
    cores = {role: (sum(one.cpu_times()[:2]) - before[role]) / result["seconds"] for role, one in watched.items()}
    print(
        f"{streams} streams: {result['output_tokens_per_s']:.0f} tokens/s;",
        f"first token, median {result['first_token_ms']['p50']:.0f} ms;",
        f"gap, p99 {result['chunk_gap_ms']['p99']:.0f} ms; cores:",
        *(f"{role} {share:.2f}" for role, share in cores.items()),
        flush=True,
    )


if __name__ == "__main__":
    with TemporaryDirectory() as scratch, private_ray(namespace="serve", log_to_driver=False):
        deploy(Path(sys.argv[1] if sys.argv[1:] else "configs/llama3.yaml"), Path(scratch))
        for count in 1, 32, 256, 256, 256:
            measure(count)
