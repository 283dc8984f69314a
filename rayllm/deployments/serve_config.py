"""Checks a Ray Serve config, and refuses the mistakes that Serve would pass over."""

from collections.abc import Collection
from difflib import get_close_matches
from typing import Any

from pydantic import ValidationError
from ray.serve import schema

from rayllm.deployments import IMPORT_PATH
from rayllm.deployments.settings import AppSettings
from rayllm.errors import SetupError


def check_config(config: dict[str, Any]) -> dict[str, AppSettings]:
    """Gives the settings of each of its rayllm applications, by name."""
    check_keys(config, schema.ServeDeploySchema.model_fields, "")
    try:
        applications = schema.ServeDeploySchema.model_validate(config).applications
    except ValidationError as error:
        problem = error.errors()[0]
        raise SetupError(f"{'.'.join(map(str, problem['loc']))}: {problem['msg']}.") from None
    except AttributeError:  # Serve's own check takes this for granted
        raise SetupError("Each entry of `deployments` must be a mapping with a `name`.") from None
    check_keys(config.get("http_options", {}), schema.HTTPOptionsSchema.model_fields, "http_options.")
    found = {}
    for index, (given, application) in enumerate(zip(config["applications"], applications, strict=True)):
        place = f"applications[{index}]"
        check_keys(given, schema.ServeApplicationSchema.model_fields, f"{place}.")
        for number, override in enumerate(given.get("deployments", [])):
            check_keys(override, schema.DeploymentSchema.model_fields, f"{place}.deployments[{number}].")
        try:
            if application.import_path.replace(":", ".") == IMPORT_PATH.replace(":", "."):
                found[application.name] = AppSettings.parse(application.args)
        except SetupError as error:
            raise SetupError(f"In {place}.args: {error}") from None
    if not found:
        raise SetupError(f"No application has `import_path: {IMPORT_PATH}`.")
    return found


def check_keys(given: dict[str, Any], known: Collection[str], place: str) -> None:
    for key in given:
        if key not in known:
            near = get_close_matches(str(key), known, n=1)
            advice = f"Did you mean {near[0]}?" if near else f"The keys there are {', '.join(known)}."
            raise SetupError(f"Unknown key {place}{key}. {advice}")
