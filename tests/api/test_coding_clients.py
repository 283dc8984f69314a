"""Codex CLI, Claude Code and OpenCode finish a task of several turns, set up as `docs/agents.md` says.

They are large, and they try to reach their makers, so these tests run only when asked for, and with no network:

    npm install --prefix DIR @openai/codex @anthropic-ai/claude-code opencode-ai
    unshare -rn sh -c 'ip link set lo up && CLIENTS=DIR/node_modules/.bin pytest tests/api/test_coding_clients.py'
"""

import json
import os
import socket
import subprocess

import pytest
from huggingface_hub import snapshot_download
from transformers import PreTrainedTokenizerFast

from tests.api.scripted import ScriptedModel, make_llm, serving, xml_call
from tests.chat.templates import TEMPLATES
from tests.servers import SMOLLM2

pytestmark = pytest.mark.skipif("CLIENTS" not in os.environ, reason="needs the clients: see this file's docstring")

TASK = "Copy tide.txt to copy.txt"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """With a real vocabulary, since a client's prompt would be too long in bytes."""
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "run this where there is only loopback"
    tokenizer = PreTrainedTokenizerFast.from_pretrained(
        snapshot_download(SMOLLM2, allow_patterns="tokenizer*", local_files_only=True)
    )
    tokenizer.add_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>"])
    tokenizer.chat_template = TEMPLATES["xml"].replace("</s>", tokenizer.eos_token)
    with make_llm(tmp_path_factory.mktemp("scripted"), tokenizer, context=1 << 16) as llm:
        yield ScriptedModel(llm)


@pytest.fixture(scope="module")
def url(model):
    with serving(model) as url:
        yield url


def finish_task(model, folder, shell, command, **environment):
    """`shell` gives the call that runs a command."""

    def script(prompt):
        if "<function=" in prompt:
            turn = "Copied, and it is 3 m." if "cp tide.txt" in prompt else shell("cp tide.txt copy.txt")
        else:
            turn = shell("cat tide.txt") if prompt.startswith("<|system|>[{") else "A title"
        return ("Next step.\n</think>\n\n" if prompt.endswith("<think>\n") else "") + turn

    model.follow(script)
    (folder / "home").mkdir()
    (folder / "work").mkdir()
    (folder / "work/tide.txt").write_text("high water is 3 m\n")
    environment |= {"HOME": str(folder / "home"), "PATH": f"{os.environ['CLIENTS']}:{os.environ['PATH']}"}
    done = subprocess.run(
        command,
        cwd=folder / "work",
        env=environment,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=280,
    )
    assert done.returncode == 0 and "Copied, and it is 3 m." in done.stdout, done
    assert (folder / "work/copy.txt").read_text() == "high water is 3 m\n"
    turns = [
        (prompt, share)
        for prompt, share in zip(model.prompts, model.cached_shares, strict=True)
        if "<function=" in prompt
    ]
    print(f"{command[0]}: later prompts were {[round(share, 3) for _, share in turns]} cached")
    assert len(turns) == 2 and all(share > 0.9 and "high water" in prompt for prompt, share in turns)
    assert "Next step." in turns[0][0]


def test_codex(model, url, tmp_path):
    settings = [
        "model_provider=rayllm",
        f'model_providers.rayllm={{name="rayllm", base_url="{url}/v1", env_key="RAYLLM_API_KEY"}}',
        *("analytics.enabled=false", "feedback.enabled=false", "check_for_update_on_startup=false"),
    ]
    command = ["codex", "exec", "-m", "scripted", *(f"--config={setting}" for setting in settings)]
    command += ["--skip-git-repo-check", "--sandbox=workspace-write", TASK]
    finish_task(model, tmp_path, lambda line: xml_call("exec_command", cmd=line), command, RAYLLM_API_KEY="none")


def test_claude_code(model, url, tmp_path):
    environment = {
        "ANTHROPIC_BASE_URL": url,
        "ANTHROPIC_AUTH_TOKEN": "none",
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
    }
    environment |= dict.fromkeys(["ANTHROPIC_MODEL", "ANTHROPIC_DEFAULT_HAIKU_MODEL"], "scripted")
    command = ["claude", "-p", TASK, "--permission-mode=acceptEdits", "--allowedTools=Bash(cat:*),Bash(cp:*)"]
    finish_task(model, tmp_path, lambda line: xml_call("Bash", command=line), command, **environment)


def test_opencode(model, url, tmp_path):
    provider = {"npm": "@ai-sdk/openai-compatible", "options": {"baseURL": f"{url}/v1"}, "models": {"scripted": {}}}
    config = {"provider": {"rayllm": provider}, "autoupdate": False, "share": "disabled"}
    environment = {"OPENCODE_CONFIG_CONTENT": json.dumps(config), "OPENCODE_DISABLE_MODELS_FETCH": "1"}
    command = ["opencode", "run", "-m", "rayllm/scripted", TASK]
    finish_task(
        model, tmp_path, lambda line: xml_call("bash", command=line, description="Runs it"), command, **environment
    )
