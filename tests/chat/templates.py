"""A small chat template for each kind of format, and the means to use one without a model."""

import re
import tempfile
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from types import SimpleNamespace

from rayllm import SamplingParams
from rayllm.chat.messages import read_conversation
from rayllm.chat.request import ChatRequest
from rayllm.engine.inputs.encoding import Encoder
from rayllm.engine.inputs.tokenizer import Tokenizer
from tests.checkpoints import EOS, make_tokenizer

TOOLS = "{% if tools %}<|system|>{{ tools | tojson }}</s>{% endif %}"
THOUGHT = "{% if m.reasoning_content %}<think>\n{{ m.reasoning_content }}\n</think>\n\n{% endif %}"
OPENED = "<think>\n{% if enable_thinking is false %}\n\n</think>\n\n{% endif %}"
AS_JSON = "{{ c.function.arguments | tojson }}"
STRING_OR_JSON = "{{ v if v is string else v | tojson }}"


def template(calls="", thought="", tools=TOOLS, prompt="", checks="", content="{{ m.content }}"):
    return (
        f"{tools}{{% for m in messages %}}{checks}<|{{{{ m.role }}}}|>{thought}{content}"
        f"{{% if m.tool_calls %}}{calls}{{% endif %}}</s>{{% endfor %}}"
        f"{{% if add_generation_prompt %}}<|assistant|>{prompt}{{% endif %}}"
    )


def each_call(body, between=""):
    return f"{{% for c in m.tool_calls %}}{body}{{{{ '' if loop.last else {between!r} }}}}{{% endfor %}}"


def each_argument(body, between=""):
    ending = f"{{{{ '' if loop.last else {between!r} }}}}"
    return f"{{% for k, v in c.function.arguments.items() %}}{body}{ending}{{% endfor %}}"


def refuse(condition):
    return f"{{% if {condition} %}}{{{{ raise_exception('no') }}}}{{% endif %}}"


NAME = "{{ c.function.name }}"
HERMES_CALLS = each_call(f'<tool_call>\n{{"name": "{NAME}", "arguments": {AS_JSON}}}\n</tool_call>', "\n")
ALTERNATES = (
    "{% if m.role == 'user' or (m.role == 'assistant' and not m.tool_calls) %}"
    + refuse("(m.role == 'user') != (turns.count % 2 == 0)")
    + "{% set turns.count = turns.count + 1 %}{% endif %}"
)
COUNTER = "{% set turns = namespace(count=0) %}"
FIRST_SYSTEM_ONLY = refuse("m.role == 'system' and not loop.first")
NESTED = (
    "{% macro xml(v) %}{% if v is mapping %}{% for k, w in v.items() %}<|x|><{{ k }}>{{ xml(w) }}<|x|></{{ k }}>"
    "{% endfor %}{% elif v is iterable and v is not string %}{% for w in v %}<|x|><item>{{ xml(w) }}<|x|></item>"
    f"{{% endfor %}}{{% else %}}{STRING_OR_JSON}{{% endif %}}{{% endmacro %}}"
)
RAW = (
    "{% macro raw(v) %}{% if v is string %}<|q|>{{ v }}<|q|>{% elif v is mapping %}{{ '{' }}"
    "{% for k, w in v | dictsort %}{{ k }}:{{ raw(w) }}{{ '' if loop.last else ',' }}{% endfor %}}"
    "{% elif v is iterable %}[{% for w in v %}{{ raw(w) }}{{ '' if loop.last else ',' }}{% endfor %}]"
    "{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"
)
CHANNELS = (
    f"{TOOLS}{{% for m in messages %}}{{% if m.role == 'assistant' %}}"
    + refuse("m.tool_calls and m.content and m.thinking")
    + "{% if m.thinking %}<|start|>assistant<|channel|>analysis<|message|>{{ m.thinking }}<|end|>{% endif %}"
    "{% if m.tool_calls %}{% set c = m.tool_calls[0] %}"
    f"<|start|>assistant to=functions.{NAME}<|channel|>commentary json<|message|>{AS_JSON}</s>"
    "{% else %}<|start|>assistant<|channel|>final<|message|>{{ m.content }}</s>{% endif %}"
    "{% elif loop.first or m.role != 'system' %}<|start|>{{ m.role }}<|message|>{{ m.content }}<|end|>{% endif %}"
    "{% endfor %}{% if add_generation_prompt %}<|start|>assistant{% endif %}"
)
XML = each_argument("<parameter={{ k }}>\n{{ v | tojson if v is sequence and v is not string else v }}\n</parameter>\n")
KEY_AND_VALUE = each_argument("<|key|>{{ k }}<|value|>" + STRING_OR_JSON + "<|/value|>")
TYPED = each_argument('<p name="{{ k }}" text="{{ v is string }}">' + STRING_OR_JSON + "</p>")
PYTHON = each_argument("{{ k }}={{ ([v] | string)[1:-1] }}", ", ")

# Those whose calls can be worked out.
TEMPLATES = {
    "json": template(HERMES_CALLS, THOUGHT),
    "json list": template(
        "[CALLS][" + each_call(f'{{"name": "{NAME}", "arguments": {AS_JSON}, "id": "{{{{ c.id }}}}"}}', ", ") + "]",
        tools=COUNTER + TOOLS,
        checks=ALTERNATES + FIRST_SYSTEM_ONLY + refuse("m.tool_calls and m.tool_calls[0].id | length != 9"),
    ),
    "name first": template(
        each_call(f"[CALLS]{NAME}[ARGS]{AS_JSON}"),
        content="{% if m.content is string %}{{ m.content }}{% else %}{% for b in m.content %}"
        "{{ '[THINK]' + b.thinking + '[/THINK]' if b.thinking else b.text }}{% endfor %}{% endif %}",
    ),
    "id for name": template("<|calls|>" + each_call("<|call|>{{ c.id }}<|args|>" + AS_JSON) + "<|/calls|>"),
    "bare json": template(
        refuse("m.tool_calls | length > 1") + each_call(f'{{"name": "{NAME}", "parameters": {AS_JSON}}}'),
        content="{{ '' if m.tool_calls else m.content }}",
    ),
    "text arguments": template(each_call("<|call|>" + NAME + "\n```\n{{ '' + c.function.arguments }}\n```"), tools=""),
    "xml": template(
        each_call(f"<tool_call>\n<function={NAME}>\n{XML}</function>\n</tool_call>", "\n"),
        THOUGHT,
        prompt=OPENED,
        checks=FIRST_SYSTEM_ONLY,
    ),
    "key and value": template(
        each_call(f"<tool_call>{NAME}{KEY_AND_VALUE}</tool_call>"),
        "{% if m.reasoning %}<|reason|>{{ m.reasoning }}<|/reason|>{% endif %}",
    ),
    "typed xml": template("<calls>" + each_call(f'<invoke name="{NAME}">{TYPED}</invoke>') + "</calls>"),
    "nested xml": template(
        each_call(f'<|x|><invoke name="{NAME}">{{{{ xml(c.function.arguments) }}}}<|x|></invoke>'), tools=NESTED + TOOLS
    ),
    "python": template(
        "<|calls|>[" + each_call(f"{NAME}({PYTHON})", ", ") + "]<|/calls|>",
        content="{{ m.content if m.tool_calls or m.role != 'assistant' else '<|say|>' + m.content + '<|/say|>' }}",
    ),
    "raw quotes": template(
        each_call(f"<|call|>call:{NAME}{{{{ raw(c.function.arguments) }}}}<|/call|>"), tools=RAW + TOOLS
    ),
    "channels": CHANNELS,
}
OTHERS = {
    "no tools": template(tools=COUNTER, checks=refuse("m.role not in ('user', 'assistant')") + ALTERNATES),
    "last system only": "{{ (messages | selectattr('role', 'eq', 'system') | list or [{}])[-1].content }}"
    + template(tools="", content="{{ m.content if m.role != 'system' }}", prompt="<think>\n"),
    "only a list": template(tools="{% if tools %}Use <tool_call>. {% endif %}" + TOOLS),
    "only a list, unexplained": template(),
    "unreadable": template(each_call(f"{NAME} takes {{{{ c.function.arguments.values() | join(' and ') }}}}.")),
    "only parts": template(tools="", content="{% for part in m.content %}{{ part.text }}{% endfor %}"),
}
TAGS = re.compile(r"<\|/?\w+\|>|</?(?:think|tool_call)>|\[/?[A-Z]{4,}\]")


def tokenizer_for(source, tags_are_tokens=True):
    """Bytes, and perhaps the template's tags. As in Qwen's, those without bars are added but not special."""
    tokenizer = make_tokenizer()
    tags = sorted(set(TAGS.findall(source))) if tags_are_tokens else []
    tokenizer.add_tokens([tag for tag in tags if re.match(r"</?\w", tag)])
    tokenizer.add_tokens([tag for tag in tags if not re.match(r"</?\w", tag)], special_tokens=True)
    tokenizer.chat_template = source
    return tokenizer


@dataclass
class Chat:
    encoder: Encoder
    folder: tempfile.TemporaryDirectory

    @property
    def tokenizer(self):
        return self.encoder.tokenizer.backend

    def request(self, messages=({"role": "user", "content": "Hi"},), params=None, **options):
        return ChatRequest(self.encoder, read_conversation([*messages], **options), SamplingParams(**params or {}))

    def prompt(self, messages, **options):
        return self.encoder.tokenizer.decode(read_conversation(messages, **options).encode(self.encoder).token_ids)

    def reference(self, messages, **options):
        return self.encoder.tokenizer.templater.apply_chat_template(messages, tokenize=False, **options)


@cache
def chat(name, tags_are_tokens=True):
    """Takes the name of a template above, or a template."""
    folder = tempfile.TemporaryDirectory()
    tokenizer_for((TEMPLATES | OTHERS).get(name, name), tags_are_tokens).save_pretrained(folder.name)
    checkpoint = SimpleNamespace(
        name="m", max_model_len=8192, vocab_size=1000, eos_token_ids=[EOS], config={}, pooling=None
    )
    return Chat(Encoder(checkpoint, Tokenizer(Path(folder.name)), None), folder)


def tool(name, strict=False, required=(), **properties):
    parameters = {"type": "object", "properties": properties, "required": [*required]}
    return {
        "type": "function",
        "function": {"name": name, "description": "", "parameters": parameters, "strict": strict},
    }


def call(name, arguments, call_id="abcdefghi"):
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
