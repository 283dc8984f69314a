"""The way from a replica to the ingress, over real sockets. The tests play Serve and the engine."""

import asyncio
import math
import pickle
from collections import defaultdict
from contextlib import aclosing
from types import SimpleNamespace

import pytest
import zmq
from msgspec.structs import replace
from ray.exceptions import RayActorError

from rayllm import SamplingParams
from rayllm.api.metrics import Metrics
from rayllm.api.model import ModelChangedError
from rayllm.deployments.cluster.monitor import ModelView
from rayllm.deployments.cluster.status import DeploymentStatus
from rayllm.deployments.ingress import remote_model
from rayllm.deployments.ingress.admission import Admission
from rayllm.deployments.ingress.pacing import Inbox, Pacer
from rayllm.deployments.ingress.receiver import Receiver
from rayllm.deployments.ingress.turns import Turns
from rayllm.deployments.messages import GenerateCall, StreamFrame
from rayllm.deployments.replica.control import ReplicaControl
from rayllm.deployments.replica.deployment import ModelReplica
from rayllm.deployments.replica.sender import Sender
from rayllm.deployments.settings import ModelSettings
from rayllm.engine.control import EngineStatus
from rayllm.engine.outputs.processor import OutputProcessor
from rayllm.engine.params import Segments
from rayllm.engine.request import Delta, Request, SequenceUpdate
from rayllm.engine.step import Adapter, MediaItem
from rayllm.errors import EngineError, UnknownModelError
from tests.checkpoints import make_checkpoint
from tests.pooling.models import save_model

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

    async def answer(self, call):
        await self.sender.answer(pickle.loads(pickle.dumps(call)))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return make_checkpoint(tmp_path_factory.mktemp("model"))


@pytest.fixture
def little_patience(monkeypatch):
    monkeypatch.setattr(remote_model, "STRAGGLERS_S", 0.5)


def view(is_updating=False):
    return ModelView(DeploymentStatus({}, 1, is_updating, "ok", None), num_ingresses=1, allowance=9)


def connect(folder, replica=None, chunks_per_second=math.inf, **engine):
    admission = Admission("m", 0)
    admission.latest = view()
    link = remote_model.Link(None, admission, Metrics().of("m"), Receiver("127.0.0.1"), Pacer(chunks_per_second), 600)
    model = remote_model.RemoteModel(ModelSettings.parse({"model": str(folder), "engine": engine}), link)
    replica = replica or Replica(model)
    model.send = replica.answer
    return model, replica


def ask(model, adapter=None):
    params = SamplingParams(n=2, max_tokens=LENGTH, ignore_eos=True, detokenize=False)
    return model.generate(model.input_processor.make_requests(PROMPTS, params, adapter))


async def read(model, adapter=None):
    """Gives the tokens of each choice, and the number of chunks."""
    tokens = defaultdict(list)
    chunks = [deltas async for deltas in ask(model, adapter)]
    for delta in (delta for deltas in chunks for delta in deltas):
        tokens[delta.request_id, delta.index] += delta.token_ids
    assert not model.link.receiver.inboxes and not model.link.pacer.streams
    return tokens, len(chunks)


def test_over_the_budget_only_the_first_and_the_last_chunk_go(folder):
    async def main():
        model, replica = connect(folder, chunks_per_second=1e-4)
        tokens, chunks = await read(model)
        assert tokens == WHOLE and chunks <= 2 and not replica.sender.calls

    asyncio.run(main())


def test_held_tokens_go_when_they_are_due_though_no_more_come():
    async def main():
        inbox = Inbox(Turns())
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
        connection = replica.sender.connection_to(model.link.receiver.address)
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

        async def send_twice(call):
            model.send = second.answer
            await asyncio.gather(first.answer(call), second.answer(call))

        model.send = send_twice
        assert (await read(model))[0] == WHOLE
        assert not first.sequences and not second.sequences

    asyncio.run(main())


def test_a_resumed_call_names_the_weights_that_began_the_reply(folder):
    async def main():
        model, replica = connect(folder)
        replica.task.cancel()
        fingerprints, has_begun = [], asyncio.Event()

        async def begin_and_die(call):
            fingerprints.append(call.fingerprint)
            if len(fingerprints) > 1:
                raise EngineError("other weights")
            answering = asyncio.create_task(replica.answer(call))
            await asyncio.sleep(0)
            replica.sender.deliver([SequenceUpdate(next(iter(replica.sequences)), [1])])
            await has_begun.wait()
            answering.cancel()
            raise RayActorError()

        model.send = begin_and_die
        with pytest.raises(EngineError, match="other weights"):
            async for _ in ask(model):
                has_begun.set()
        assert fingerprints == [None, replica.sender.fingerprint]

    asyncio.run(main())


def test_a_replica_without_the_key_is_not_heard(folder, little_patience):
    async def main():
        model, replica = connect(folder)
        model.link.receiver.address = replace(model.link.receiver.address, key=zmq.curve_keypair()[0])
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
        with model.link.receiver.open_inbox() as (number, inbox):
            call = asyncio.create_task(
                replica.answer(GenerateCall(requests, "", None, model.link.receiver.address, number))
            )
            if was_connected:
                await inbox.wait()
                assert replica.sequences
            model.link.receiver.task.cancel()
            model.link.receiver.socket.close()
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
        assert not replica.sequences and not replica.sender.calls and not model.link.receiver.inboxes
        replica.task = asyncio.create_task(replica.step())
        newer, _ = connect(folder, replica)
        assert (await read(newer))[0] == WHOLE
        assert list(replica.sender.connections) == [model.link.receiver.address, newer.link.receiver.address]

    asyncio.run(main())


def test_a_call_for_another_version_is_made_anew_but_one_for_a_new_adapter_waits(folder, monkeypatch):
    monkeypatch.setattr(remote_model, "RESEND_S", 0)

    async def main():
        model, replica = connect(folder, enable_lora=True)
        older = ModelSettings.parse({"model": str(folder), "engine": {"max_model_len": 50}})
        refusals = []

        async def send(call):
            return refusals.pop() if refusals else await replica.answer(call)

        model.send, refusals = send, [older]
        with pytest.raises(ModelChangedError) as change:
            await anext(ask(model))
        assert change.value.model.input_processor.checkpoint.max_model_len == 50
        refusals = [older]
        with pytest.raises(ModelChangedError):  # no new version would bring an adapter that is in no config
            await read(model, Adapter("new", "", ""))
        model.adapters, refusals = {"new": ""}, [older] * 3
        model.link.admission.latest = view(is_updating=True)
        assert (await read(model, Adapter("new", "", "")))[0] == WHOLE and not refusals
        refusals = [older]
        model.link.admission.latest = view(is_updating=False)
        with pytest.raises(UnknownModelError):
            await read(model, Adapter("new", "", ""))

    asyncio.run(main())


def test_a_request_that_outlives_three_replicas_fails_at_the_fourth(folder):
    async def main():
        model, _ = connect(folder)

        async def die(call):
            raise RayActorError()

        model.send = die
        with pytest.raises(EngineError, match=r"4 replicas of .* died while running this request"):
            await read(model)
        assert model.metrics.metrics.totals["resumed_streams", "m"] == [3] and not model.link.admission.open_calls

    asyncio.run(main())


def test_the_texts_that_a_dead_replica_had_not_embedded_go_to_the_next(tmp_path):
    save_model(tmp_path, "bert")

    async def main():
        model, replica = connect(tmp_path)
        replica.task.cancel()
        calls, has_one = [], asyncio.Event()

        async def embed_one_and_die(call):
            calls.append([request.id for request in call.requests])
            answering = asyncio.create_task(replica.answer(call))
            await asyncio.sleep(0)
            number, _ = replica.sequences.popitem()
            replica.sender.deliver([SequenceUpdate(number, [], "stop", pooled=bytes([len(calls)]))])
            if len(calls) > 1:
                return await answering
            await has_one.wait()
            answering.cancel()
            raise RayActorError()

        model.send, vectors = embed_one_and_die, []
        params = SamplingParams(max_tokens=0, pooling=Segments())
        async for deltas in model.generate(model.input_processor.make_requests(PROMPTS, params, None)):
            vectors += [(delta.request_id, delta.pooled) for delta in deltas]
            has_one.set()
        assert calls == [["a", "b"], ["a"]] and vectors == [("b", b"\1"), ("a", b"\2")]

    asyncio.run(main())


@pytest.mark.parametrize(
    ("version", "fingerprint", "context", "outcome"),
    [
        ("own", None, 256, None),
        ("other", None, 256, "its settings"),
        ("other", 1, 256, None),
        ("own", 2, 256, EngineError),
        ("other", 1, LENGTH, EngineError),
    ],
)
def test_a_replica_resumes_on_the_same_weights_whatever_the_version(folder, version, fingerprint, context, outcome):
    async def main():
        model, scripted = connect(folder)
        replica = ModelReplica.__new__(ModelReplica)
        replica.sender, replica.version = scripted.sender, "own"
        replica.settings = ModelSettings(model="its settings")
        core = SimpleNamespace(status=EngineStatus())
        replica.control = ReplicaControl(core, replica.sender, replica.settings.engine, None)
        replica.checkpoint = SimpleNamespace(max_model_len=context)
        requests = model.input_processor.make_requests(PROMPTS, SamplingParams(max_tokens=LENGTH, detokenize=False))
        try:
            settings = await replica.generate(
                GenerateCall(requests, version, fingerprint, model.link.receiver.address, 0)
            )
        except EngineError:
            return EngineError
        return settings and settings.model

    assert asyncio.run(main()) == outcome


def test_a_replica_without_a_vision_tower_resumes_no_reply_about_an_image():
    replica = ModelReplica.__new__(ModelReplica)
    replica.settings = ModelSettings(model="m")
    request = Request("", [1, 2], SamplingParams(), media=[MediaItem(b"", 0, 1, 1, None, b"")])
    for vision in None, "some":
        replica.checkpoint = SimpleNamespace(max_model_len=100, vision=vision)
        assert replica.can_run(request) == bool(vision)
