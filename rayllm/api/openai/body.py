"""The fields that chat and completions share, and their translation to sampling parameters."""

from typing import Annotated, Any, ClassVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, model_validator

from rayllm.engine.generation.prompts import Prompter
from rayllm.engine.params import SamplingParams
from rayllm.errors import RequestError


class Fields(BaseModel):
    """Clients send fields of other servers, and null for what they leave unset. Both are ignored."""

    model_config = ConfigDict(extra="allow", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def drop_nulls(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        return {name: value for name, value in data.items() if value is not None}


def as_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


class StreamOptions(Fields):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class GenerationBody(Fields):
    """A field with the name of a sampling parameter is passed on as that. The engine checks the ranges."""

    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    n: int | None = None
    max_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    seed: int | None = None
    stop: Annotated[list[str], BeforeValidator(as_list, str | list[str])] | None = None
    stop_token_ids: list[int] | None = None
    ignore_eos: bool | None = None
    include_stop_str_in_output: bool | None = None
    skip_special_tokens: bool | None = None
    truncate_prompt_tokens: int | None = None
    cache_salt: str | None = None

    # Fields that would change the result and are not implemented, each with the values that change nothing.
    UNSUPPORTED: ClassVar[dict[str, tuple[Any, ...]]] = {
        "best_of": (1,),
        "use_beam_search": (False,),
        "presence_penalty": (0,),
        "frequency_penalty": (0,),
        "repetition_penalty": (1,),
        "logit_bias": ({},),
        "min_tokens": (0,),
        "bad_words": ([],),
        "allowed_token_ids": (),
        "echo": (False,),
        "prompt_logprobs": (),
        "response_format": ({"type": "text"},),
        "structured_outputs": (),
        "guided_json": (),
        "guided_regex": (),
        "guided_choice": (),
        "guided_grammar": (),
    }

    def sampling_params(self, prompter: Prompter, **overrides: Any) -> SamplingParams:
        for name, value in (self.model_extra or {}).items():
            if name in self.UNSUPPORTED and value not in self.UNSUPPORTED[name]:
                raise RequestError(f"{name} is not supported. Leave it out.", name, "unsupported_parameter")
        names = type(self).model_fields.keys() & SamplingParams.__struct_fields__
        return prompter.make_params(**{name: getattr(self, name) for name in names} | overrides)
