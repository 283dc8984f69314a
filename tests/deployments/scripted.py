"""The application with a scripted engine core.

A model is a folder with a config.json. Each token is a function of its `salt`, the seed and the position.
"""

import json

from rayllm.deployments.application import build_application, build_service
from rayllm.deployments.replica.deployment import ModelReplica
from rayllm.engine.outputs.parallel_sampling import choice_seed
from tests.deployments.scripted_worker import ScriptedActor, token_at


def write_model(folder, salt=0, **config):
    """Gives the model's entry in `models`."""
    folder.mkdir(exist_ok=True)
    config |= {"vocab_size": 1000, "max_position_embeddings": 100_000, "salt": salt}
    (folder / "config.json").write_text(json.dumps(config))
    return {"model": str(folder), "name": "m", "engine": {"skip_tokenizer_init": True}}


def reply_of(salt, seed, prompt_length, length):
    return [token_at(salt, choice_seed(seed, 0), prompt_length + number) for number in range(length)]


class ScriptedReplica(ModelReplica):
    worker_class = ScriptedActor


def build_app(args):
    return build_application(args, ScriptedReplica)


def build_llm(args):
    return build_service(args, ScriptedReplica)
