"""The way from a replica to the ingress, over real sockets. All tests but the last play Serve and the engine."""

import asyncio
import pickle
from collections import defaultdict
from contextlib import aclosing
from types import SimpleNamespace

import httpx
import pytest
import zmq
from msgspec.structs import replace

from rayllm import SamplingParams
from rayllm.api.metrics import Metrics
from rayllm.deployments.ingress import remote_model
from rayllm.deployments.ingress.pacing import Inbox, Pacer
from rayllm.deployments.ingress.receiver import Receiver
from rayllm.deployments.messages import GenerateCall, StreamFrame
from rayllm.deployments.replica.sender import Sender
from rayllm.deployments.settings import ModelSettings
from rayllm.engine.outputs.processor import OutputProcessor
from rayllm.engine.request import Delta, SequenceUpdate
from rayllm.errors import EngineError
from tests.checkpoints import make_checkpoint
from tests.servers import serve_run, wait_until, write_config

LENGTH = 40
PROMPTS = {"a": [1], "b": [1, 2, 3]}
WHOLE = {
    (name, index): [*range(len(prompt), len(prompt) + LENGTH)] for name, prompt in PROMPTS.items() for index in (0, 1)
}


class Replica:
    """Each token is its own position."""

    def __init__(self, model):
        self.sequences = {}
        self.sender = Sender(OutputProcessor(self, model.input_processor.checkpoint, None), lambda: None, fingerprint=1)
        self.task = asyncio.create_task(self.step())

    def add(self, request):
        self.sequences[request.id] = [*range(len(request.tokens), request.prompt_length + LENGTH)]

    def abort(self, sequence_id):
        del self.sequences[sequence_id]

    async def step(self):
        while True:
            await asyncio.sleep(0.001)
            updates = [
                SequenceUpdate(number, [rest.pop(0)], None if rest else "length")
                for number, rest in self.sequences.items()
            ]
            self.sequences = {number: rest for number, rest in self.sequences.items() if rest}
            self.sender.deliver(updates)

    async def answer(self, call, admitted):
        await self.sender.answer(pickle.loads(pickle.dumps(call)))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return make_checkpoint(tmp_path_factory.mktemp("model"))


@pytest.fixture
def little_patience(monkeypatch):
    monkeypatch.setattr(remote_model, "STRAGGLERS_S", 0.5)


def connect(folder, replica=None, chunks_per_second=1e6):
    handle = SimpleNamespace(options=lambda **options: None)
    ends = Receiver("127.0.0.1"), Pacer(chunks_per_second)
    model = remote_model.RemoteModel(ModelSettings(model=str(folder)), handle, None, Metrics().of("m"), *ends)
    replica = replica or Replica(model)
    model.send = replica.answer
    return model, replica


def ask(model):
    params = SamplingParams(n=2, max_tokens=LENGTH, ignore_eos=True, detokenize=False)
    return model.generate(model.input_processor.make_requests(PROMPTS, params))


async def read(model):
    """Gives the tokens of each choice, and the number of chunks."""
    tokens = defaultdict(list)
    chunks = [deltas async for deltas in ask(model)]
    for delta in (delta for deltas in chunks for delta in deltas):
        tokens[delta.request_id, delta.index] += delta.token_ids
    assert not model.receiver.inboxes and not model.pacer.streams
    return tokens, len(chunks)


def test_over_the_budget_only_the_first_and_the_last_chunk_go(folder):
    async def main():
        model, replica = connect(folder, chunks_per_second=1e-4)
        tokens, chunks = await read(model)
        assert tokens == WHOLE and chunks <= 2 and not replica.sender.calls

    asyncio.run(main())


def test_held_tokens_go_when_they_are_due_though_no_more_come():
    async def main():
        inbox = Inbox()
        chunks = Pacer(chunks_per_second=20).chunks(inbox, streamed=True)
        frames = (StreamFrame(0, n, 1, Delta("a", 0, text, [n]), last=False) for n, text in enumerate("xyz"))
        inbox.put(next(frames))
        assert await anext(chunks) == [Delta("a", 0, "x", [0])]
        for frame in frames:
            inbox.put(frame)
        assert await asyncio.wait_for(anext(chunks), 60) == [Delta("a", 0, "yz", [1, 2])]

    asyncio.run(main())


@pytest.mark.parametrize("lost", [0, 1, 10, LENGTH], ids=["receipt", "first", "middle", "last"])
def test_a_lost_message_loses_no_token(folder, little_patience, lost):
    async def main():
        model, replica = connect(folder)
        connection = replica.sender.connection_to(model.receiver.address)
        messages, socket = [], connection.socket

        def send(message, flags):
            if len(messages) != lost:
                socket.send(message, flags)
            messages.append(message)

        connection.socket = SimpleNamespace(send=send, disable_monitor=socket.disable_monitor, close=socket.close)
        assert (await read(model))[0] == WHOLE
        assert len(messages) > LENGTH + 1 and not replica.sequences

    asyncio.run(main())


@pytest.mark.parametrize("same_replica", [False, True])
def test_a_call_that_runs_twice_repeats_no_token(folder, same_replica):
    async def main():
        model, first = connect(folder)
        second = first if same_replica else Replica(model)

        async def send_twice(call, admitted):
            model.send = second.answer
            await asyncio.gather(first.answer(call, admitted), second.answer(call, admitted))

        model.send = send_twice
        assert (await read(model))[0] == WHOLE
        assert not first.sequences and not second.sequences

    asyncio.run(main())


def test_a_replica_without_the_key_is_not_heard(folder, little_patience):
    async def main():
        model, replica = connect(folder)
        model.receiver.address = replace(model.receiver.address, key=zmq.curve_keypair()[0])
        with pytest.raises(EngineError, match="could not reach the ingress's port"):
            await anext(ask(model))
        assert not replica.sender.connections and not replica.sequences

    asyncio.run(main())


@pytest.mark.parametrize("was_connected", [True, False])
def test_the_work_of_an_ingress_that_is_gone_is_freed(folder, was_connected):
    async def main():
        model, replica = connect(folder)
        replica.task.cancel()
        requests = model.input_processor.make_requests(PROMPTS, SamplingParams(detokenize=False))
        with model.receiver.open_inbox() as (number, inbox):
            call = asyncio.create_task(
                replica.answer(GenerateCall(requests, "", None, model.receiver.address, number), False)
            )
            if was_connected:
                await inbox.wait()
                assert replica.sequences
            model.receiver.socket.close()
            await asyncio.wait_for(call, 30)
        assert not replica.sequences and not replica.sender.connections

    asyncio.run(main())


def test_a_hang_up_frees_the_work_and_each_ingress_keeps_its_connection(folder):
    async def main():
        model, replica = connect(folder)
        async with aclosing(ask(model)) as chunks:
            replica.task.cancel()
            waiting = asyncio.ensure_future(anext(chunks))
            while not replica.sequences:
                await asyncio.sleep(0)
            replica.sender.deliver([SequenceUpdate(next(iter(replica.sequences)), [1])])
            await waiting
        await asyncio.sleep(0)
        assert not replica.sequences and not replica.sender.calls and not model.receiver.inboxes
        replica.task = asyncio.create_task(replica.step())
        newer, _ = connect(folder, replica)
        assert (await read(newer))[0] == WHOLE
        assert list(replica.sender.connections) == [model.receiver.address, newer.receiver.address]

    asyncio.run(main())


@pytest.mark.slow
def test_the_proxy_over_grpc_carries_a_huge_reply_and_a_hang_up(tmp_path):
    model = make_checkpoint(tmp_path / "model", max_position_embeddings=16384)
    config, url = write_config(tmp_path, "llama3.yaml", lambda args: args["models"][0].update(model=str(model)))
    with serve_run(config, url, tmp_path), httpx.Client(base_url=url, timeout=120) as http:
        body = {"prompt": [7] * 4000, "n": 32, "max_tokens": 1, "echo": True, "logprobs": 1}
        huge = http.post("/v1/completions", json=body)
        assert len(huge.json()["choices"]) == 32 and len(huge.content) > 4 << 20
        body = {"prompt": "a", "max_tokens": 16000, "ignore_eos": True, "stream": True}
        with http.stream("POST", "/v1/completions", json=body) as stream:
            lines = stream.iter_lines()
            assert next(lines).startswith("data: {")
            wait_until(lambda: http.get("/status").json()["models"][0]["running"])
        wait_until(lambda: not http.get("/status").json()["models"][0]["running"])
        assert "abandoned" in (tmp_path / "log").read_text()
