"""`rayllm batch` as a process: killed halfway, and then finished on Ray Data."""

import json
import subprocess

import pytest

from tests.checkpoints import make_checkpoint
from tests.servers import command, wait_until

LINES = 120


@pytest.mark.slow
def test_a_killed_run_is_finished_by_two_replicas(tmp_path):
    requests, results = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    bodies = ({"prompt": "a", "guided_choice": [f"reply {n}"]} for n in range(LINES))
    lines = [json.dumps({"custom_id": str(n), "url": "/v1/completions", "body": body}) for n, body in enumerate(bodies)]
    requests.write_text("\n".join([*lines, "not json"]))
    arguments = [*command("rayllm"), "batch", make_checkpoint(tmp_path / "model"), "-i", requests, "-o", results]

    with subprocess.Popen([*arguments, "--device=cpu", "--max-num-seqs=2"]) as process:
        wait_until(lambda: process.poll() is not None or (results.exists() and results.read_text().count("\n") > 3))
        process.kill()
    kept = results.read_text().rpartition("\n")[0]
    assert 3 <= kept.count("\n") < LINES - 1
    subprocess.run([*arguments, "--device=cpu", "--replicas=2"], check=True)

    assert results.read_text().startswith(kept)
    found = [json.loads(line) for line in results.read_text().splitlines()]
    texts = [
        (int(one["custom_id"]), one["response"]["body"]["choices"][0]["text"]) for one in found if not one["error"]
    ]
    assert sorted(texts) == [(n, f"reply {n}") for n in range(LINES)] and len(found) == LINES + 1
