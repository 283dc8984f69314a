"""Writes configuration.md from the models that check the settings: `python -m docs.make_configuration`."""

from pathlib import Path
from typing import Literal, get_args, get_origin

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from rayllm.config import EngineConfig, GenerationOverrides, MediaLimits, SpeculativeConfig, TensorizerSettings
from rayllm.deployments.settings import AppSettings, Autoscaling, IngressAutoscaling, ModelSettings, Resources

INTRODUCTION = """# Configuration

A config is an ordinary [Ray Serve config](https://docs.ray.io/en/latest/serve/production-guide/config.html)
whose `import_path` is `rayllm.deployments:build_app`. The keys below go under its `args`; `configs/` has
examples. An unknown key is an error that suggests the near one. `rayllm check FILE` finds such errors
without starting anything. Under `serve run`, a file without `http_options.host` listens on every interface,
and so needs keys or `allow_anonymous`.

`python -m docs.make_configuration` writes this page.
"""
SECTIONS = {
    "`args`": AppSettings,
    "Each of `models`": ModelSettings,
    "`engine`": EngineConfig,
    "`engine.model_loader_extra_config`": TensorizerSettings,
    "`engine.override_generation_config`": GenerationOverrides,
    "`engine.limit_mm_per_prompt`": MediaLimits,
    "`engine.speculative_config`": SpeculativeConfig,
    "`resources`": Resources,
    "`autoscaling`": Autoscaling,
    "`args.ingress`": IngressAutoscaling,
}


def row(name: str, field: FieldInfo) -> str:
    text = " ".join((field.description or "").split())
    if get_origin(field.annotation) is Literal:
        text += " One of " + ", ".join(f"`{choice}`" for choice in get_args(field.annotation)) + "."
    default = f"`{str(field.default).lower()}`" if isinstance(field.default, str | int | float) else ""
    return f"| `{name}` | {default} | {text} |"


def section(title: str, settings: type[BaseModel]) -> str:
    rows = [row(name, field) for name, field in settings.model_fields.items() if name in settings.__annotations__]
    return "\n".join(
        [
            f"## {title}",
            "",
            settings.__doc__ or "",
            "",
            "| Key | Default | Meaning |",
            "|---|---|---|",
            *rows,
            "",
        ]
    )


def render() -> str:
    return "\n".join([INTRODUCTION, *(section(*entry) for entry in SECTIONS.items())])


if __name__ == "__main__":
    Path(__file__).with_name("configuration.md").write_text(render())
