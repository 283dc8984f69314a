"""The real API and engine around a tiny model that writes what a test says, wherever its grammar lets it."""

import asyncio
import json
import socket
import threading
from contextlib import contextmanager

import uvicorn
from msgspec.structs import replace

from rayllm import LLM
from rayllm.api.app import create_app
from rayllm.api.metrics import Metrics
from tests.checkpoints import BOS, EOS

SIZES = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}


def make_llm(folder, tokenizer, context=8192):
    tokenizer.save_pretrained(folder)
    config = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "vocab_size": len(tokenizer), **SIZES}
    config |= {"max_position_embeddings": context, "bos_token_id": BOS, "eos_token_id": tokenizer.eos_token_id or EOS}
    (folder / "config.json").write_text(json.dumps(config))
    return LLM(folder, load_format="dummy", device="cpu", max_num_seqs=4)


def writing(tokenizer, text):
    """A logits processor. It ends the reply after the text."""
    script = [*tokenizer.encode(text, add_special_tokens=False), tokenizer.templater.eos_token_id]

    def force(generated, logits):
        logits[script[min(len(generated), len(script) - 1)]] = 1e4
        return logits

    return force


def xml_call(name, **arguments):
    """In the format of the template named `xml`."""
    values = {key: value if isinstance(value, str) else json.dumps(value) for key, value in arguments.items()}
    tags = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
    return f"<tool_call>\n<function={name}>\n{tags}</function>\n</tool_call>"


class ScriptedModel:
    """`script` is the text of every reply, or a function from a prompt's text to that."""

    name = "scripted"

    def __init__(self, llm):
        self.llm = llm
        self.input_processor = llm.llm_engine.input_processor
        self.adapters = {}
        self.metrics = Metrics().of(self.name)
        self.lock = asyncio.Lock()
        self.script = ""
        self.prompts = []
        self.cached_shares = []

    def follow(self, script):
        self.script, self.prompts, self.cached_shares = script, [], []

    async def generate(self, requests):
        (request,), engine = requests, self.llm.llm_engine
        prompt = engine.tokenizer.decode(request.prompt_token_ids)
        text = self.script(prompt) if callable(self.script) else self.script
        request.params = replace(request.params, temperature=0, logits_processors=[writing(engine.tokenizer, text)])
        async with self.lock:
            engine.output_processor.add(request)
            batches = []
            while engine.output_processor.requests:
                batches.append(engine.output_processor.process(engine.core.step()))
        self.prompts.append(prompt)
        self.cached_shares.append(batches[-1][0].cached_tokens / len(request.prompt_token_ids))
        for batch in filter(None, batches):
            yield batch

    def problem(self):
        return None

    def replicas(self):
        return {"RUNNING": 1}


@contextmanager
def serving(*models):
    """Gives the URL."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        server = uvicorn.Server(uvicorn.Config(create_app(models, Metrics()), log_level="warning"))
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            thread.join()
