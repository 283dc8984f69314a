"""The `args` of the application in a Serve config."""

import os
import re
from hashlib import sha256
from ipaddress import ip_address
from typing import Any, Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, field_validator, model_validator
from ray.serve.config import AutoscalingConfig

from rayllm.api.keys import HASH_PATTERN, Keys
from rayllm.config import EngineConfig, MaybePath, Settings
from rayllm.errors import SetupError

MODEL_PREFIX = "Model-"  # of the name of a model's deployment
# By Ray's names for accelerators. Where a card has several sizes, the least.
GPU_MEMORY_GIB = {
    **{"A10": 22, "A10G": 22, "A30": 24, "A40": 45, "A100": 40, "A100-40G": 40, "A100-80G": 80},
    **{"L4": 22, "L40": 45, "L40S": 45, "RTX-PRO-6000": 95, "H20": 95, "H100": 80, "H200": 140, "GH200": 95},
    **{"B200": 179, "GB200": 185, "B300": 268, "GB300": 277},
}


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


class IngressAutoscaling(Settings, AutoscalingConfig):
    """Any of Ray's keys, and these. The greatest need wins."""

    max_replicas: PositiveInt = 8
    """Most ingress replicas. `min_replicas` is 1."""
    target_ongoing_requests: PositiveFloat = 512
    """Open requests that one ingress should have."""
    target_cpu: float | None = Field(default=0.6, gt=0, le=1)
    """The share of one core that an ingress should use."""
    upscale_delay_s: NonNegativeFloat = 2
    """How long a need for more must last."""
    look_back_period_s: PositiveFloat = 4
    """The time over which the load is averaged."""
    metrics_interval_s: PositiveFloat = 2
    """How often it is reported."""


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

    @field_validator("accelerator_type")
    @classmethod
    def check_spelling(cls, name: str | None) -> str | None:
        """No node would ever match it, and the replica would wait for ever."""
        for known in GPU_MEMORY_GIB:
            if name and name != known and re.sub(r"NVIDIA|TESLA|[\W_]", "", name.upper()) == known.replace("-", ""):
                raise ValueError(f"Ray spells {name} as {known}")
        return name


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
    adapters_dir: MaybePath | None = Field(default=None, min_length=1)
    """A folder or URI of adapters. A client that asks for `NAME:sql` gets its folder `sql`. Turns `enable_lora` on."""
    max_ongoing_requests: PositiveInt | None = None
    """Most requests in one replica. Default: `max_num_seqs`, or 1,024 on a GPU and 64 on a CPU."""
    max_queued_requests: PositiveInt = 1024
    """Most requests that wait for a replica, in all ingresses together. The next gets a 429."""
    queue_timeout_s: PositiveFloat = 600
    """How long a request waits for a replica: one with room, one that is starting, or a replacement."""
    step_timeout_s: float | None = Field(default=None, ge=2)
    """Sets `engine.step_timeout_s`."""
    drain_timeout_s: NonNegativeFloat = 600
    """How long a replica that is no longer wanted may go on with its requests."""
    max_surge_percent: int | None = Field(default=None, ge=0, le=100)
    """New replicas that a redeploy starts before it stops old ones. Default: 25 if one more fits now, or else 0."""
    runtime_env: dict[str, Any] = Field(default_factory=dict)
    """Added to the application's `runtime_env`, for this model's replicas and ranks."""

    @model_validator(mode="before")
    @classmethod
    def fill_in_engine(cls, values: Any) -> Any:
        if not (isinstance(values, dict) and isinstance(engine := values.get("engine", {}), dict)):
            return values
        has_adapters = bool(values.get("adapters") or values.get("adapters_dir"))
        implied = {"enable_lora": has_adapters, "step_timeout_s": values.get("step_timeout_s")}
        return values | {"engine": {key: value for key, value in implied.items() if value} | engine}

    @property
    def served_name(self) -> str:
        return self.name or self.model

    @property
    def deployment_name(self) -> str:
        """Serve puts it in the names of files and actors."""
        return MODEL_PREFIX + re.sub(r"[^\w.-]", "-", self.served_name).strip("-")[-100:]

    @property
    def control_key(self) -> str:
        """Updated weights and loaded adapters outlast a redeploy, unless it names another checkpoint."""
        return f"{self.served_name} ({self.model} at {self.engine.revision})"

    @property
    def version(self) -> str:
        """A request that was made under one version's settings is not valid under another's."""
        return sha256(self.model_dump_json(include={"model", "engine"}).encode()).hexdigest()[:16]


class AppSettings(Settings):
    """The whole application."""

    models: list[ModelSettings] = Field(min_length=1)
    """The models. A request that names none gets the first."""
    api_keys: list[str] = Field(default=[], repr=False)
    """Hashes of keys, as `sha256:HEX`. With any key, every route but `/health` and the page needs one."""
    api_keys_env: str | None = None
    """An environment variable of the ingress that holds more keys, with commas between them."""
    api_keys_file: str | None = None
    """A file of named keys on each ingress's node. It is reread, so keys change with no restart."""
    admin_keys_env: str | None = None
    """The same as `api_keys_env`, for the keys that may change a model. To any other, those routes are 404."""
    allow_anonymous: bool = False
    """Whether to listen beyond loopback with no key."""
    share_prefix_cache: bool = False
    """Whether keys get hits on one another's prompts, which tells each what the others have sent."""
    ingress: IngressAutoscaling = Field(default_factory=IngressAutoscaling)
    """How many ingress replicas there are. Default: one to eight, by their load."""
    ingress_resources: dict[str, PositiveFloat] = Field(default_factory=dict)
    """Custom resources for each ingress, to keep it on a node that lasts. Its streams die with it."""
    chunks_per_second: PositiveFloat | None = None
    """Past so many chunks a second, a chunk holds several tokens. Default: none in HAProxy mode, or else 1,100."""
    cors_origins: list[str] = Field(default_factory=list)
    """The origins whose pages may call the API from a browser, or `*`. Default: none."""
    allowed_media_domains: list[str] = Field(default_factory=list)
    """Sets `engine.allowed_media_domains` of each model that has none."""
    log_prompts: bool = False
    """Whether the log line of a request holds its prompt."""

    @field_validator("api_keys")
    @classmethod
    def check_hashed(cls, keys: list[str]) -> list[str]:
        if not all(re.match(HASH_PATTERN, key) for key in keys):
            raise ValueError(
                "Ray logs an application's args, so write each key as sha256:HEX (printf %s KEY | sha256sum), or use "
                "api_keys_file or api_keys_env. Replace any key that Ray has seen"
            )
        return keys

    @model_validator(mode="after")
    def pass_on_media_domains(self) -> Self:
        for index, model in enumerate(self.models):
            if self.allowed_media_domains and not model.engine.allowed_media_domains:
                engine = model.engine.model_copy(update={"allowed_media_domains": self.allowed_media_domains})
                self.models[index] = model.model_copy(update={"engine": engine})
        return self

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

    @property
    def has_keys(self) -> bool:
        return bool(self.api_keys or self.api_keys_env or self.api_keys_file)

    def read_keys(self) -> Keys | None:
        keys, admin_keys = self.api_keys + self.keys_in("api_keys_env"), self.keys_in("admin_keys_env")
        is_open = not (self.has_keys or admin_keys)
        return None if is_open else Keys(keys, self.api_keys_file, self.share_prefix_cache, admin_keys)

    def keys_in(self, setting: str) -> list[str]:
        variable = getattr(self, setting)
        keys = os.environ.get(variable, "").replace(",", " ").split() if variable else []
        if variable and not keys:
            raise SetupError(
                f"{setting} names {variable}, which is empty or not set on the ingress's node. "
                "Set it there before Ray starts."
            )
        return keys

    def check_exposure(self, host: str | None) -> None:
        if host is not None and not (self.has_keys or self.allow_anonymous or is_loopback(host)):
            raise SetupError(
                f"The server would listen on {host} with no API key. Give it keys (api_keys_env or api_keys_file), or "
                "set allow_anonymous: true. With http_options.host: 127.0.0.1 it needs neither."
            )


def is_loopback(host: str) -> bool:
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
