"""The worker of `scripted.py`. It starts in a moment, since it imports neither torch nor Serve."""

import os
import time
from zlib import crc32

from rayllm import SetupError
from rayllm.deployments.executor.worker_actor import WorkerActor
from rayllm.engine.checkpoint import open_checkpoint
from rayllm.engine.core import Stats
from rayllm.engine.request import SequenceUpdate

STEP_S = 0.02
BLOCK = 64


def token_at(salt, seed, position):
    return crc32(repr((salt, seed, position)).encode()) % 1000


class ScriptedCore:
    def __init__(self, salt, slots):
        self.salt, self.slots = salt, slots
        self.sequences, self.cache, self.hits = {}, set(), {}

    @property
    def busy(self):
        return bool(self.sequences)

    def add(self, request):
        self.sequences[request.id] = request
        self.hits[request.id] = BLOCK * (tuple(request.tokens[:BLOCK]) in self.cache)
        self.cache.add(tuple(request.tokens[:BLOCK]))

    def abort(self, sequence_id):
        self.sequences.pop(sequence_id, None)

    def step(self):
        time.sleep(STEP_S * self.busy)
        return [self.advance(request) for request in list(self.sequences.values())[: self.slots]]

    def advance(self, request):
        request.tokens.append(token_at(self.salt, request.params.seed, len(request.tokens)))
        if is_last := len(request.tokens) - request.prompt_length >= request.params.max_tokens:
            self.abort(request.id)
        return SequenceUpdate(request.id, request.tokens[-1:], "length" if is_last else None, self.hits[request.id])

    def stats(self):
        return Stats(running=min(len(self.sequences), self.slots), waiting=max(0, len(self.sequences) - self.slots))


class ScriptedActor(WorkerActor):
    def init_device(self, *arguments):
        pass

    def init_distributed(self, driver):
        pass

    def load_model(self, model):
        config = open_checkpoint(model, self.settings).config
        if missing := [name for name in config.get("needs", ()) if name not in os.environ]:
            raise SetupError(f"It lacks {missing}.")
        self.core = ScriptedCore(config["salt"], self.settings.max_num_seqs or 1000)

    def make_core(self, followers):
        return self.core
