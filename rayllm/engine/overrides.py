"""Applies `hf_overrides` to a model's config.json."""

from typing import Any

Json = dict[str, Any]

ROPE_KEYS = {"rope_parameters", "rope_scaling", "rope_theta"}


def apply_overrides(config: Json, overrides: Json) -> Json:
    """A key replaces the file's, but a sub-model's section, such as `text_config`, is merged."""
    sections = {key for key in config if key.endswith("_config") and key != "quantization_config"}
    merged = config | overrides
    for key in (key for key in sections if isinstance(config[key], dict) and isinstance(merged[key], dict)):
        inner = overrides.get(key, {})
        if key == "text_config":  # where the language model's keys are read, though people set them outside
            own = (config[key].keys() | ROPE_KEYS) - {"architectures", "model_type"}
            inner = {name: value for name, value in overrides.items() if name in own} | inner
        merged[key] = apply_overrides(config[key], inner)
    return merged | reconcile_rope(config, overrides)


def reconcile_rope(config: Json, overrides: Json) -> Json:
    """Rope has an old spelling and a new one. The override must win in whichever the file uses."""
    if ROPE_KEYS.isdisjoint(overrides):
        return {}
    old = config.get("rope_parameters") or {}
    kept = {key: old[key] for key in ("rope_theta", "partial_rotary_factor") if key in old}
    theta = {"rope_theta": overrides["rope_theta"]} if "rope_theta" in overrides else {}
    if overrides.get("rope_parameters"):
        return {"rope_scaling": None, "rope_parameters": kept | theta | overrides["rope_parameters"]}
    return {"rope_parameters": (kept if "rope_scaling" in overrides else old) | theta} if old else {}
