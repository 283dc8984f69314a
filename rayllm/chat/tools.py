"""A tool that the model may call."""

from dataclasses import dataclass, field

from rayllm.chat.custom_grammar import as_pattern
from rayllm.chat.format import to_json
from rayllm.chat.parts import Json
from rayllm.chat.schemas import simplified

FREE_TEXT: Json = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}


@dataclass(frozen=True)
class Tool:
    name: str
    description: str = ""
    parameters: Json = field(default_factory=dict)
    strict: bool = False  # its schema binds even a call that is not forced
    deferred: bool = False  # a message describes it, so the list of tools and its cached prefix stay as they were
    custom: bool = False  # it takes free text, which the model writes as the one argument `input`
    pattern: str | None = None  # which that text must match

    @classmethod
    def for_free_text(cls, name: str, description: str, text_format: Json) -> "Tool":
        """OpenAI's custom tool. The model is shown its grammar."""
        grammar, pattern = text_format.get("grammar") or text_format, None
        if isinstance(grammar, dict) and isinstance(definition := grammar.get("definition"), str) and definition:
            description += f"\n\nThe input follows this grammar ({grammar.get('syntax')}):\n{definition}"
            pattern = as_pattern(name, grammar.get("syntax"), definition)
        return cls(name, description, FREE_TEXT, strict=True, custom=True, pattern=pattern)

    def for_template(self, simplify: bool = False) -> Json:
        parameters = self.parameters or {"type": "object", "properties": {}}
        parameters = simplified(parameters, parameters, depth=1) if simplify else parameters
        function = {"name": self.name, "description": self.description, "parameters": parameters}
        return {"type": "function", "function": function}


def describe_tools(tools: list[Tool]) -> str:
    """For tools that become known within a conversation."""
    described = (to_json(tool.for_template()["function"]) for tool in tools)
    return "\n".join(["These functions can now be called:", *described])
