"""A model's `config.json`, as a family reads it."""

import re
from collections.abc import Mapping
from reprlib import Repr
from typing import Any

from rayllm.engine.ops.elementwise.activation import Activation
from rayllm.errors import SetupError

NUMBER = re.compile(r"-?\d+(\.\d*)?([eE][-+]?\d+)?")
BRIEF = Repr()
BRIEF.maxlevel, BRIEF.maxlist, BRIEF.maxdict = 1, 3, 2
ACTIVATIONS = {
    "silu": Activation.SILU,
    "swish": Activation.SILU,
    "gelu": Activation.GELU,
    "gelu_new": Activation.GELU_TANH,
    "gelu_fast": Activation.GELU_TANH,
    "gelu_pytorch_tanh": Activation.GELU_TANH,
    "relu": Activation.RELU,
    "relu2": Activation.RELU2,
}


class Config:
    """A key that is null counts as absent. A key that is needed and absent is an error that names it."""

    def __init__(self, values: Mapping[str, Any], max_model_len: int, path: str = "") -> None:
        self.values = values
        self.max_model_len = max_model_len
        self.path = path

    def __getitem__(self, key: str) -> Any:
        return self.first(key)

    def first(self, *spellings: str) -> Any:
        """The value under the first of these keys that is present."""
        for key in spellings:
            if (value := self.get(key)) is not None:
                return value
        raise SetupError(f"config.json lacks `{self.path}{spellings[0]}`, which this architecture needs.")

    def get(self, key: str, default: Any = None) -> Any:
        value = self.values.get(key)
        if isinstance(value, str) and NUMBER.fullmatch(value):
            raise SetupError(f"config.json has the number at `{self.path}{key}` in quotes. Take them away.")
        return default if value is None else value

    def section(self, key: str) -> "Config":
        return Config(self.get(key, {}), self.max_model_len, f"{self.path}{key}.")

    def with_defaults(self, **defaults: Any) -> "Config":
        """Fills in the keys that the file leaves out. Those that it sets to null stay so."""
        return Config({**defaults, **self.values}, self.max_model_len, self.path)

    def with_values(self, **values: Any) -> "Config":
        return Config({**self.values, **values}, self.max_model_len, self.path)

    def choose(self, key: str, options: Mapping[Any, Any], default: Any) -> Any:
        value = self.get(key, default)
        if value not in options:
            raise self.refusal(key, f"It implements: {', '.join(map(str, options))}.")
        return options[value]

    def activation(self, key: str, default: str) -> Activation:
        return self.choose(key, ACTIVATIONS, default)

    def require(self, **implemented: Any) -> None:
        """Refuses keys that would change the mathematics, unless they are absent or have these values."""
        for key, value in implemented.items():
            if self.get(key, value) != value:
                raise self.refusal(key)

    def refusal(self, key: str, advice: str = "") -> SetupError:
        setting = f"`{self.path}{key}` to {BRIEF.repr(self.get(key))}"
        return SetupError(f"config.json sets {setting}, which rayllm does not implement. {advice}".strip())
