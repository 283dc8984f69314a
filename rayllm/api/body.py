"""The fields that the dialects share, and their translation to sampling parameters."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from rayllm.chat.messages import Fields, Many
from rayllm.chat.parts import Json
from rayllm.engine.inputs.grammar import KINDS
from rayllm.engine.inputs.processor import InputProcessor
from rayllm.engine.params import SamplingParams, StructuredOutputsParams
from rayllm.validation import require

GRAMMAR_FIELDS = {
    *(f"guided_{kind}" for kind in KINDS),
    *("structured_outputs", "response_format", "text", "output_config", "output_format", "tools"),
}


def as_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


class Format(Fields):
    """What the reply must be. The dialects keep the schema in different places."""

    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: Json | None = None

    def constraint(self, field: str) -> StructuredOutputsParams | None:
        if self.type != "json_schema":
            return StructuredOutputsParams(json_object=True) if self.type == "json_object" else None
        schema = (self.json_schema or self.model_extra or {}).get("schema")
        require(isinstance(schema, dict), field, "of the type json_schema needs a `schema` that is an object")
        return StructuredOutputsParams(json=schema)


class StructuredOutputs(Fields):
    regex: str | None = None
    choice: Many[str] | None = None
    grammar: str | None = None
    json_object: bool = False

    def constraint(self) -> StructuredOutputsParams:
        others = dict(self.model_extra or {})  # `json` cannot be the name of a field
        schema = others.pop("json", None)
        require(not others.get("structural_tag"), "structured_outputs.structural_tag", "is not supported")
        return StructuredOutputsParams(
            json=schema,
            regex=self.regex,
            choice=self.choice,
            grammar=self.grammar,
            json_object=self.json_object,
        )


class SamplingBody(Fields):
    """A field with the name of a sampling parameter is passed on as that. The engine checks the ranges."""

    model: str | None = None
    stream: bool = False
    priority: int = Field(0, ge=-(2**63), lt=2**63)
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    seed: int | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: Json | None = None
    allowed_token_ids: Many[int] | None = None
    bad_words: Many[str] | None = None
    min_tokens: int | None = None
    stop: Annotated[Many[str], BeforeValidator(as_list, str | list[str])] | None = None
    stop_token_ids: Many[int] | None = None
    ignore_eos: bool | None = None
    include_stop_str_in_output: bool | None = None
    skip_special_tokens: bool | None = None
    truncate_prompt_tokens: int | None = None
    cache_salt: str | None = None
    guided_json: Json | str | None = None
    guided_regex: str | None = None
    guided_choice: Many[str] | None = None
    guided_grammar: str | None = None
    structured_outputs: StructuredOutputs | None = None

    @property
    def may_constrain(self) -> bool:
        return not self.model_fields_set.isdisjoint(GRAMMAR_FIELDS)

    def sampling_params(self, input_processor: InputProcessor, **overrides: Any) -> SamplingParams:
        """A `Format`'s constraint comes as `guided_decoding`, so that a second constraint is noticed."""
        require(not (self.model_extra or {}).get("logits_processors"), "logits_processors", "work only in Python")
        given = {
            name: getattr(self, name) for name in type(self).model_fields.keys() & SamplingParams.__struct_fields__
        }
        if self.logit_bias:
            valid = all(key.isascii() and key.isdigit() and len(key) < 10 for key in self.logit_bias)
            require(valid, "logit_bias", "must have token ids of the vocabulary as its keys")
            given["logit_bias"] = {int(key): bias for key, bias in self.logit_bias.items()}
        given["structured_outputs"] = self.structured_outputs and self.structured_outputs.constraint()
        return input_processor.make_params(**given | overrides)


class ChoicesBody(SamplingBody):
    """For the dialects that can give several choices."""

    n: int | None = None
    best_of: int | None = None
    use_beam_search: bool | None = None
    length_penalty: float | None = None
    early_stopping: bool | Literal["never"] | None = None
    max_tokens: int | None = None
    prompt_logprobs: int | None = None
