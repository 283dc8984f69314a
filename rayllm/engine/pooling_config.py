"""How an embedder, a classifier or a reranker reads its input and pools, from the checkpoint's own files. No torch."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from rayllm.engine.files import read_json, read_optional
from rayllm.errors import SetupError

Json = dict[str, Any]

FILES = ["sentence_*_config.json", "config_sentence_transformers.json", "tokenizer_config.json"]
ENCODERS = ("bert", "camembert", "distilbert", "modernbert", "mpnet", "roberta", "xlm-roberta")
MODES = {  # with the key of each in older files
    "cls": "pooling_mode_cls_token",
    "max": "pooling_mode_max_tokens",
    "mean": "pooling_mode_mean_tokens",
    "mean_sqrt_len_tokens": "pooling_mode_mean_sqrt_len_tokens",
    "weightedmean": "pooling_mode_weightedmean_tokens",
    "lasttoken": "pooling_mode_lasttoken",
}
PIPELINES = re.compile(r"Transformer( Pooling( Dense)*( Normalize)?| LogitScore)?")
DOCUMENT_PROMPTS = ("document", "passage", "corpus")
ACTIVATIONS = ("Identity", "Sigmoid", "Softmax", "Tanh")


@dataclass(frozen=True)
class DenseModule:
    path: str  # its folder in the checkpoint
    inputs: int
    outputs: int
    bias: bool
    activation: str  # the name of a class in torch.nn


@dataclass(frozen=True)
class PoolingConfig:
    modes: tuple[str, ...]  # their vectors are concatenated
    size: int  # of the result
    is_causal: bool
    dense: tuple[DenseModule, ...] = ()
    normalize: bool = False
    labels: tuple[str, ...] = ()  # a classifier has some
    has_head: bool = False  # the checkpoint's own, for sequence classification
    answer_token_ids: tuple[int, ...] = ()  # the score is the first one's logit, less the second's
    activation: str = "Identity"  # of a classifier's logits
    prompts: dict[str, str] = field(default_factory=dict)
    default_prompt: str = ""
    include_prompt: bool = True  # whether the prompt's tokens are pooled
    lowercase: bool = False
    message_format: str | None = None  # set if the input goes through the chat template: flat or structured
    template_variables: Json = field(default_factory=dict)
    max_length: int | None = None
    query_length: int | None = None  # these two may be shorter still
    document_length: int | None = None
    truncation_side: str = "right"
    truncate_dim: int | None = None  # how many dimensions are kept, after normalizing

    @property
    def task(self) -> Literal["embed", "classify", "score"]:
        return "embed" if not self.labels else "score" if len(self.labels) == 1 else "classify"

    @property
    def noun(self) -> str:
        return {"embed": "an embedding model", "classify": "a classifier", "score": "a reranker"}[self.task]

    @property
    def needs_whole_prompts(self) -> bool:
        """Whether one step must compute all of a prompt, with no prefix from the cache."""
        return not self.is_causal or self.modes != ("lasttoken",)

    def length_of(self, prompt_name: str | None) -> int | None:
        is_document = prompt_name in DOCUMENT_PROMPTS
        return self.query_length if prompt_name == "query" else self.document_length if is_document else None

    def prompt(self, *names: str) -> str:
        """The first of these that the checkpoint has, or else its default."""
        return next((self.prompts[name] for name in names if name in self.prompts), self.default_prompt)


def read_pooling(folder: Path, config: Json, fetch: Callable[[list[str]], Path]) -> PoolingConfig | None:
    """Gives None for a model that generates."""
    has_modules = (folder / "modules.json").exists()
    has_head = str(config.get("architectures")).endswith("ForSequenceClassification']")
    is_causal = config.get("is_causal") is not False and config.get("model_type") not in ENCODERS
    if is_causal and not (has_modules or has_head):
        return None
    try:
        modules = list_modules(folder) if has_modules else []
        folder = fetch([*FILES, *(f"{path}/config.json" for _, path in modules if path)])
        pooling = PoolingConfig(("mean",), config.get("hidden_size") or config["dim"], is_causal)
        if has_head and all(kind != "Pooling" for kind, _ in modules):
            pooling = with_head(pooling, config)
        for kind, path in modules:
            pooling = with_module(pooling, kind, path, read_optional(folder / path / "config.json"))
        return with_input_settings(pooling, folder, config)
    except (KeyError, TypeError, AttributeError) as error:
        raise SetupError(f"The pooling files in {folder} lack a key, or have a wrong value: {error!r}") from error


def list_modules(folder: Path) -> list[tuple[str, str]]:
    """The class and the folder of each of sentence-transformers' modules."""
    listed = read_json(folder / "modules.json", list)
    modules = [(re.sub(r"^sentence_transformers\.(.*\.)?", "", one["type"]), one["path"]) for one in listed]
    modules = [(kind, path) for kind, path in modules if kind != "Dropout"]
    if not PIPELINES.fullmatch(kinds := " ".join(kind for kind, _ in modules)):
        raise SetupError(
            f"modules.json lists {kinds or 'nothing'}. rayllm implements a Transformer that is followed by "
            "LogitScore, or by Pooling, any number of Dense and perhaps Normalize."
        )
    if not all(re.fullmatch(r"\w*", path) for _, path in modules):
        raise SetupError("Each `path` in modules.json must name a folder beside it.")
    return modules


def with_head(pooling: PoolingConfig, config: Json) -> PoolingConfig:
    names = {int(index): name for index, name in (config.get("id2label") or {}).items()}
    labels = tuple(names.get(index, f"LABEL_{index}") for index in range(len(names) or config.get("num_labels", 2)))
    usual = "Sigmoid" if len(labels) == 1 else "Softmax"
    by_problem = {"multi_label_classification": "Sigmoid", "regression": "Identity"}
    return replace(
        pooling,
        modes=("lasttoken" if pooling.is_causal else config.get("classifier_pooling", "cls"),),
        size=len(labels),
        labels=labels,
        has_head=True,
        activation=by_problem.get(config.get("problem_type", ""), usual),
    )


def with_module(pooling: PoolingConfig, kind: str, path: str, values: Json) -> PoolingConfig:
    if kind == "Pooling":
        if not values:
            raise SetupError(f"modules.json lists {path}, and the checkpoint has no {path}/config.json.")
        given = values.get("pooling_mode") or [mode for mode, key in MODES.items() if values.get(key)] or "mean"
        modes = (given,) if isinstance(given, str) else tuple(given)
        if not MODES.keys() >= set(modes):
            raise SetupError(f"{path}/config.json sets `pooling_mode` to {given!r}. Known: {', '.join(MODES)}.")
        size = pooling.size * len(modes)
        return replace(pooling, modes=modes, size=size, include_prompt=values.get("include_prompt", True))
    if kind == "Dense":
        if values.get("use_residual") or values.get("module_input_name") not in (None, "sentence_embedding"):
            raise SetupError(f"{path} has a residual, or reads single tokens, which rayllm does not implement.")
        activation = values.get("activation_function", "Tanh").rpartition(".")[2]
        module = DenseModule(path, pooling.size, values["out_features"], values.get("bias", True), activation)
        return replace(pooling, dense=(*pooling.dense, module), size=module.outputs)
    if kind == "LogitScore":
        answers = tuple(token for token in (values["true_token_id"], values.get("false_token_id")) if token is not None)
        scoring = replace(pooling, modes=("lasttoken",), size=1, labels=("LABEL_0",), activation="Sigmoid")
        return replace(scoring, answer_token_ids=answers)
    return replace(pooling, normalize=True) if kind == "Normalize" else pooling


def with_input_settings(pooling: PoolingConfig, folder: Path, config: Json) -> PoolingConfig:
    transformer: Json = next(map(read_json, sorted(folder.glob(FILES[0]))), {})
    model, tokenizer = (read_optional(folder / name) for name in FILES[1:])
    prompts = {name: prompt or "" for name, prompt in (model.get("prompts") or {}).items()}
    messages = (transformer.get("modality_config") or {}).get("message")
    processing = transformer.get("processing_kwargs") or {}
    return replace(
        pooling,
        activation=score_activation(model, config) or pooling.activation if pooling.size == 1 else pooling.activation,
        prompts=prompts,
        default_prompt=prompts[model["default_prompt_name"]] if model.get("default_prompt_name") else "",
        lowercase=transformer.get("do_lower_case", False),
        message_format=messages.get("format", "flat") if messages else None,
        template_variables=processing.get("chat_template", {}),
        max_length=read_length(processing.get("text") or {}, "max_length")
        or read_length(transformer, "max_seq_length")
        or read_length(tokenizer, "model_max_length"),
        query_length=read_length(transformer, "query_length"),
        document_length=read_length(transformer, "document_length"),
        truncation_side="left" if tokenizer.get("truncation_side") == "left" else "right",
        truncate_dim=None if pooling.labels else read_length(model, "truncate_dim"),
    )


def read_length(settings: Json, key: str) -> int | None:
    length = settings.get(key) or 0
    if not isinstance(length, int | float) or not -math.inf < length < math.inf:
        raise SetupError(f"The checkpoint's {key} must be a finite number, or null. It is {length!r:.100}.")
    return int(length) if length > 0 else None


def score_activation(model: Json, config: Json) -> str | None:
    """Each generation of sentence-transformers has saved it in another place."""
    path = (
        model.get("activation_fn")
        or (config.get("sentence_transformers") or {}).get("activation_fn")
        or config.get("sbert_ce_default_activation_function")
    )
    if path and path.rpartition(".")[2] not in ACTIVATIONS:
        raise SetupError(f"The checkpoint's scores go through {path}. rayllm implements: {', '.join(ACTIVATIONS)}.")
    return path and path.rpartition(".")[2]
