"""The controls of a request for embeddings, classes or scores."""

from typing import Literal

from msgspec import Struct

from rayllm.engine.params import INT32_MAX
from rayllm.validation import check_number, check_text, require


class PoolingParams(Struct, kw_only=True, omit_defaults=True):
    """`docs/embeddings.md` describes each."""

    dimensions: int | None = None
    use_activation: bool = True
    truncate_prompt_tokens: int | None = None
    truncation_side: Literal["left", "right"] | None = None
    max_tokens_per_doc: int | None = None
    add_special_tokens: bool = True
    prompt_name: str | None = None
    instruction: str | None = None

    def __post_init__(self) -> None:
        for field, least in ("dimensions", 1), ("truncate_prompt_tokens", -1), ("max_tokens_per_doc", 1):
            if getattr(self, field) is not None:
                check_number(getattr(self, field), field, int, least, INT32_MAX)
        for field in "prompt_name", "instruction":
            if getattr(self, field) is not None:
                check_text(getattr(self, field), field)
        for field in "use_activation", "add_special_tokens":
            require(getattr(self, field) in (True, False), field, "must be true or false")
        require(self.truncate_prompt_tokens != 0, "truncate_prompt_tokens", "must be positive, or -1")
        require(self.truncation_side in (None, "left", "right"), "truncation_side", "must be left or right")
        require(self.instruction is None or self.prompt_name is None, "prompt_name", "cannot go with an instruction")
