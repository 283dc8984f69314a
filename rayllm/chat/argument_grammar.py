"""The grammar of a call's arguments, in the model's own syntax."""

from typing import Any

from llguidance import regex_to_lark

from rayllm.chat.format import JSON, LiteralSyntax, TaggedSyntax, to_json
from rayllm.chat.lark import Lark
from rayllm.chat.markers import KEY, SLOTS, SPACE, edges, exactly, literal, padding
from rayllm.chat.parts import Json
from rayllm.chat.schemas import branches
from rayllm.chat.string_formats import FORMAT_PATTERNS
from rayllm.chat.tools import Tool
from rayllm.engine.inputs.schema import enforceable_schema

ANY_TYPE = [{"type": kind} for kind in ("string", "number", "boolean", "null", "array", "object")]
CONSTANTS = {"boolean": "true|false|True|False", "null": "null|None"}
NUMBER = r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][-+]?[0-9]+)?"
STRING_LIMITS = {"pattern", "minLength", "maxLength", "format"}
BARE_KEY = r"[^\s\"'<>(){}\[\],:=]{1,256}"


def schema_of(tool: Tool) -> Json:
    """JSON Schema allows any further property by default, which no tool wants."""
    given = tool.parameters
    if tool.pattern:
        given = given | {"properties": {"input": {"type": "string", "pattern": tool.pattern}}}
    is_open = given.keys() & {"$ref", "anyOf", "oneOf", "allOf"} or (given and "properties" not in given)
    closed = {} if is_open else {"additionalProperties": False}
    return enforceable_schema({"type": "object", **closed, **given}, "tools")


def with_definitions(schema: Json, root: Json) -> Json:
    """Makes a part of a schema stand alone."""
    needed = ["x-guidance", *(["$defs", "definitions"] if "$ref" in to_json(schema) else [])]
    return {keyword: root[keyword] for keyword in needed if keyword in root} | schema


def arguments_grammar(lark: Lark, syntax: LiteralSyntax | TaggedSyntax, schema: Json | None) -> str:
    """Without a schema, the arguments need only be well formed."""
    if isinstance(syntax, TaggedSyntax):
        return TaggedGrammar(lark, syntax, schema or {}).arguments()
    if schema and syntax.quoted_keys and not syntax.raw_quote:
        return lark.json(schema)
    return LiteralGrammar(lark, syntax, schema or {}).arguments()


class ValueGrammar:
    """Follows a schema's structure in another syntax than JSON, and leaves the rest of it to llguidance."""

    def __init__(self, lark: Lark, root: Json, sorted_keys: bool) -> None:
        self.lark = lark
        self.root = root
        self.sorted_keys = sorted_keys
        self.rules: dict[tuple[int, str], str] = {}  # by the id of a schema, which may refer to itself
        self.schemas: list[Any] = []  # keeps those ids taken

    def reserve(self, schema: Any, key: str = "") -> tuple[str, bool]:
        """The name of the schema's rule, and whether it is yet to be defined."""
        identity = id(schema or None), key
        if is_new := identity not in self.rules:
            self.rules[identity] = self.lark.new_name()
            self.schemas.append(schema)
        return self.rules[identity], is_new

    def json(self, schema: Json) -> str:
        typed = {keyword: value for keyword, value in schema.items() if value is not None or keyword != "type"}
        return self.lark.json(with_definitions(typed, self.root))

    def properties(self, schema: Json) -> list[tuple[str, Any, bool]]:
        """Each key, its schema, and whether it is required."""
        required = dict.fromkeys(schema.get("required") or ())
        declared = schema.get("properties") or {}
        properties = declared | {key: True for key in required if key not in declared}
        listed = [(key, value, key in required) for key, value in properties.items() if value is not False]
        return sorted(listed, key=lambda entry: entry[0].lower()) if self.sorted_keys else listed

    def raw_string(self, schema: Json, close: str, fill: dict[str, str] | None = None) -> str:
        """A string with no escapes, and the marker that closes it."""
        lark = self.lark
        if "enum" in schema:
            return lark.spell(close.rstrip(), f"({'|'.join(map(literal, schema['enum']))})", fill=fill)
        if schema.keys().isdisjoint(STRING_LIMITS):
            return lark.until(close, fill)
        limits = [f"/(?s:.{{{schema.get('minLength', 0)},{schema.get('maxLength', '')}}})/"]
        if pattern := schema.get("pattern"):
            start, end = ("" if anchored else "(?s:.*)" for anchored in (pattern[0] == "^", pattern[-1] == "$"))
            limits.append(f"/{regex_to_lark(f'{start}(?:{pattern}){end}', 'dw')}/")
        if formatted := FORMAT_PATTERNS.get(str(schema.get("format"))):
            limits.append(f"/{regex_to_lark(formatted, 'dw')}/")
        if not lark.first_token(close):
            limits.append("~" + lark.spell(close.strip(), "(?s:.*)", "(?s:.*)", fill))
        first, *rest = lark.split(close.rstrip())
        closing = "".join(exactly(first)).replace(SLOTS[KEY], (fill or {}).get(KEY, ""))
        string = lark.terminal(f"({' & '.join(limits)})" + (f" /{closing}/" if closing else ""))
        return f"{string} {lark.spell(''.join(rest), fill=fill)}"


def repeated(item: str, separator: str, schema: Json) -> str:
    min_items, max_items = schema.get("minItems", 0), schema.get("maxItems")
    if max_items == 0:
        return ""
    counts = f"{max(min_items - 1, 0)},{'' if max_items is None else max_items - 1}"
    more = "" if max_items == 1 else f"({separator} {item}){{{counts}}}"
    return f"({item} {more}){'' if min_items else '?'}"


class LiteralGrammar(ValueGrammar):
    def __init__(self, lark: Lark, syntax: LiteralSyntax, root: Json) -> None:
        super().__init__(lark, root, syntax.sorted_keys)
        self.syntax = syntax
        self.space = " ?" if lark.exact else SPACE
        self.comma = f"/{self.space},{self.space}/"

    def arguments(self, opened: bool = False) -> str:
        """If `opened`, the first bracket has been written."""
        return self.lark.rule(*(self.object(branch, self.syntax, opened) for branch in branches(self.root, self.root)))

    def value(self, schema: Any) -> str:
        name, is_new = self.reserve(schema)
        if is_new:
            choices = (
                one for branch in branches(schema, self.root) for one in ([branch] if branch.get("type") else ANY_TYPE)
            )
            self.lark.define(name, " | ".join(map(self.typed, choices)))
        return name

    def typed(self, schema: Json) -> str:
        lark, kind, quote = self.lark, schema["type"], self.syntax.raw_quote
        if kind == "string" and quote:
            return f"{lark.spell(quote)} {self.raw_string(schema, quote)}"
        if kind == "string" and not schema.keys() & {"enum", *STRING_LIMITS}:
            return lark.rule(*map(self.quoted, '"' if self.syntax == JSON else "\"'"))
        if kind == "string" and "enum" in schema:
            return lark.rule(*(f"/{literal(spell(text))}/" for text in schema["enum"] for spell in (to_json, repr)))
        if kind in CONSTANTS and "enum" not in schema:
            return f"/{CONSTANTS[kind]}/"
        if schema == {"type": "number"}:
            return f"/{NUMBER}/"
        is_tuple = "prefixItems" in schema or isinstance(schema.get("items"), list)
        if kind == "array" and "enum" not in schema and not is_tuple:
            return self.bracketed("[]", repeated(self.value(schema.get("items")), self.comma, schema))
        if kind == "object" and not schema.keys() & {"enum", "patternProperties"}:
            return self.object(schema, JSON if self.syntax.brackets == "()" else self.syntax)
        return self.json(schema)  # the reader takes JSON within any literal

    def quoted(self, quote: str) -> str:
        characters = rf"([^{quote}\\]|\\(?s:.))*"
        tokens = self.lark.other_tokens()
        within = f" | /{quote}{characters}/ ({tokens} /{characters}/)* {tokens} /{characters}{quote}/" if tokens else ""
        return f"/{quote}{characters}{quote}/{within}"

    def bracketed(self, brackets: str, within: str, opened: bool = False) -> str:
        opening = "" if opened else "\\" + brackets[0]
        return f"/{opening}{self.space}/ {within} /{self.space}\\{brackets[1]}/"

    def object(self, schema: Json, syntax: LiteralSyntax, opened: bool = False) -> str:
        assign = f"{'' if self.lark.exact else SPACE}{syntax.assign}{self.space}"
        if not (properties := self.properties(schema)):
            others = schema.get("additionalProperties")
            key = r"""("[^"\\\n]*"|'[^'\\\n]*')""" if syntax.quoted_keys else BARE_KEY
            members = "" if others is False else repeated(f"/{key}{assign}/ {self.value(others)}", self.comma, {})
            return self.bracketed(syntax.brackets, members, opened)
        # From the last member back: those that may follow a member, and those that may come first.
        later, first = "", '""'
        for key, value, required in reversed(properties):
            spellings = {to_json(key), repr(key)} if syntax.quoted_keys else {key}
            member = f"/({'|'.join(map(literal, sorted(spellings)))}){assign}/ {self.value(value)}"
            first = self.lark.rule(f"{member} {later}", *([] if required else [first]))
            later = self.lark.rule(f"({self.comma} {member}){'' if required else '?'} {later}")
        return self.bracketed(syntax.brackets, first, opened)


class TaggedGrammar(ValueGrammar):
    def __init__(self, lark: Lark, syntax: TaggedSyntax, root: Json) -> None:
        super().__init__(lark, root, syntax.sorted_keys)
        self.syntax = syntax

    def arguments(self) -> str:
        return self.lark.rule(*map(self.members, branches(self.root, self.root)))

    def members(self, schema: Json) -> str:
        if properties := self.properties(schema):
            return " ".join(
                self.member(literal(key), value) + ("" if required else "?") for key, value, required in properties
            )
        others = schema.get("additionalProperties")
        return "" if others is False else f"{self.member(SLOTS[KEY], others)}*"

    def member(self, key: str, schema: Any) -> str:
        name, is_new = self.reserve(schema, key)
        if is_new:
            self.lark.define(name, " | ".join(self.typed({KEY: key}, branch) for branch in branches(schema, self.root)))
        return name

    def typed(self, fill: dict[str, str], schema: Json) -> str:
        lark, syntax, kind = self.lark, self.syntax, schema.get("type")
        marker = syntax.open_string if kind == "string" else syntax.open_other
        is_free = not kind or (kind == "string" and not schema.keys() & {"enum", *STRING_LIMITS})
        line_break = edges(marker)[1]
        opening = lark.spaced(marker, "".join(padding(line_break) if is_free else exactly(line_break)), fill)
        closing = lark.spaced(syntax.close, fill=fill)
        if not kind and syntax.item:  # nested tags need not pair up here
            any_closing = lark.spaced(syntax.close)
            return f"{opening} ({self.member(SLOTS[KEY], None)}* {lark.until(syntax.close)} ({any_closing})*)"
        if kind in (None, "string"):
            return f"{opening} {self.raw_string(schema, syntax.close, fill)}"
        if kind in CONSTANTS and "enum" not in schema:
            return f"{opening} /{CONSTANTS[kind]}/ {closing}"
        if kind == "array" and syntax.item and "enum" not in schema:
            return f"{opening} {repeated(self.member(literal(syntax.item), schema.get('items')), '', schema)} {closing}"
        if kind == "object" and syntax.item and "enum" not in schema:
            return f"{opening} {self.members(schema)} {closing}"
        return f"{opening} {self.json(schema)} {closing}"
