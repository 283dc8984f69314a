"""The `args` of the application in a Serve config."""

import os
from typing import Annotated, Any, Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator
from ray.serve.config import AutoscalingConfig

from rayllm.config import EngineConfig, Settings
from rayllm.errors import SetupError


class Autoscaling(Settings, AutoscalingConfig):
    """Any of Ray's keys, such as `min_replicas`, `max_replicas` and `downscale_delay_s`, and these."""

    target_ongoing_requests: PositiveFloat = 64
    """Requests, running or queued, that one replica should have."""
    upscale_delay_s: NonNegativeFloat = 10
    """How long a need for more replicas must last. The first replica starts at once."""
    target_cache_usage: float | None = Field(default=None, gt=0, le=1)
    """The share of its KV cache that a replica's running sequences should hold."""
    target_waiting: PositiveFloat | None = None
    """Sequences that should wait in one replica's engine for room to run."""


class Resources(Settings):
    """What each rank reserves of Ray's resources."""

    num_gpus: float | None = Field(default=None, gt=0, le=1)
    """A GPU or a fraction of one. Default: one, if the engine runs on a GPU."""
    num_cpus: PositiveFloat | None = None
    """Also the number of threads. Default: reserve a tenth of a CPU, and use half of the node's."""
    accelerator_type: str | None = None
    """Ray's name for a kind of GPU, such as `H100`."""
    custom: dict[str, PositiveFloat] = Field(default_factory=dict)
    """Ray's custom resources."""


class ModelSettings(Settings):
    """One model, which is one deployment."""

    model: str = Field(min_length=1)
    """Hub name, folder, `s3://` or `gs://` URI, or `modelscope://org/name`."""
    name: str | None = Field(default=None, min_length=1)
    """What clients ask for. Default: `model`."""
    aliases: list[str] = Field(default_factory=list)
    """More names that it answers to."""
    engine: EngineConfig = EngineConfig.parse({})
    """How each replica runs the model."""
    resources: Resources = Resources()
    """What each rank reserves."""
    autoscaling: Autoscaling = Field(default_factory=Autoscaling)
    """How many replicas there are. Default: one."""
    adapters: dict[str, str] = Field(default_factory=dict)
    """LoRA adapters: the name that clients ask for, and its folder or hub name. Any turn `enable_lora` on."""
    max_ongoing_requests: PositiveInt | None = None
    """Most requests in one replica. Default: `max_num_seqs`, or 1,024 on a GPU and 64 on a CPU."""
    max_queued_requests: PositiveInt = 1024
    """Most requests that wait for a replica. The next gets a 429."""
    queue_timeout_s: PositiveFloat = 600
    """How long a request waits for a replica: one with room, one that is starting, or a replacement."""
    step_timeout_s: float | None = Field(default=None, ge=2)
    """Sets `engine.step_timeout_s`."""
    drain_timeout_s: NonNegativeFloat = 600
    """How long a replica that is no longer wanted may go on with its requests."""

    @model_validator(mode="before")
    @classmethod
    def fill_in_engine(cls, values: Any) -> Any:
        if not (isinstance(values, dict) and isinstance(engine := values.get("engine", {}), dict)):
            return values
        implied = {"enable_lora": bool(values.get("adapters")), "step_timeout_s": values.get("step_timeout_s")}
        return values | {"engine": {key: value for key, value in implied.items() if value} | engine}

    @property
    def served_name(self) -> str:
        return self.name or self.model


class AppSettings(Settings):
    """The whole application."""

    models: list[ModelSettings] = Field(min_length=1)
    """The models. A request that names none gets the first."""
    api_keys: list[Annotated[str, Field(pattern=r"^[^\s,]+$")]] = Field(default=[], repr=False)
    """With any key here, every route but `/health` and the page needs one. Ray may log these."""
    api_keys_env: str | None = None
    """An environment variable of the ingress that holds more keys, with commas between them."""
    ingress_resources: dict[str, PositiveFloat] = Field(default_factory=dict)
    """Custom resources for the ingress, to keep it on a node that lasts. Its streams die with it."""
    chunks_per_second: PositiveFloat = 1100
    """Most chunks that the ingress streams in a second. Past it, a chunk holds several tokens."""
    cors_origins: list[str] = Field(default_factory=list)
    """The origins whose pages may call the API from a browser, or `*`. Default: none."""
    log_prompts: bool = False
    """Whether the log line of a request holds its prompt."""

    @model_validator(mode="after")
    def check_names(self) -> Self:
        names = set()
        for index, model in enumerate(self.models):
            if model.engine.hf_token:
                raise ValueError(f"models[{index}] has hf_token, which Ray would log. Set HF_TOKEN in the environment")
            for name in (model.served_name, *model.aliases, *model.adapters):
                if name in names:
                    raise ValueError(f"models[{index}] repeats the name {name!r}. Give it a `name` of its own")
                names.add(name)
        return self

    @property
    def aliases(self) -> dict[str, str]:
        return {alias: model.served_name for model in self.models for alias in model.aliases}

    def read_api_keys(self) -> list[str]:
        if self.api_keys_env is None:
            return self.api_keys
        keys = os.environ.get(self.api_keys_env, "").replace(",", " ").split()
        if not keys:
            raise SetupError(
                f"api_keys_env names {self.api_keys_env}, which is empty or not set on the ingress's node. "
                "Set it there before Ray starts."
            )
        return self.api_keys + keys
