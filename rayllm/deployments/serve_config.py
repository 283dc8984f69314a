"""Checks a Ray Serve config, and refuses the mistakes that Serve would pass over."""

import logging
from collections.abc import Collection
from difflib import get_close_matches
from typing import Any

from pydantic import ValidationError
from ray.serve import schema

from rayllm.deployments import IMPORT_PATH, INGRESS
from rayllm.deployments.cluster.proxy import HAPROXY_MODE
from rayllm.deployments.settings import AppSettings
from rayllm.errors import SetupError

logger = logging.getLogger("rayllm")


def check_config(config: dict[str, Any]) -> dict[str, AppSettings]:
    """Gives the settings of each of its rayllm applications, by name."""
    check_keys(config, schema.ServeDeploySchema.model_fields, "")
    try:
        parsed = schema.ServeDeploySchema.model_validate(config)
    except ValidationError as error:
        problem = error.errors()[0]
        raise SetupError(f"{'.'.join(map(str, problem['loc']))}: {problem['msg']}.") from None
    except AttributeError:  # Serve's own check takes this for granted
        raise SetupError("Each entry of `deployments` must be a mapping with a `name`.") from None
    check_keys(config.get("http_options", {}), schema.HTTPOptionsSchema.model_fields, "http_options.")
    controller_env = (parsed.controller_options and parsed.controller_options.runtime_env) or {}
    if parsed.http_options.ssl_certfile and controller_env.get("env_vars", {}).get(HAPROXY_MODE) == "1":
        raise SetupError(f"Ray's HAProxy mode has no TLS. Drop {HAPROXY_MODE}, or end TLS in front of the server.")
    found = {}
    for index, (given, application) in enumerate(zip(config["applications"], parsed.applications, strict=True)):
        place = f"applications[{index}]"
        check_keys(given, schema.ServeApplicationSchema.model_fields, f"{place}.")
        for number, override in enumerate(given.get("deployments", [])):
            check_keys(override, schema.DeploymentSchema.model_fields, f"{place}.deployments[{number}].")
        if application.import_path.replace(":", ".") != IMPORT_PATH.replace(":", "."):
            continue
        try:
            found[application.name] = settings = AppSettings.parse(application.args)
            is_exposed = parsed.proxy_location != "Disabled" and application.route_prefix is not None
            settings.check_exposure(parsed.http_options.host if is_exposed else None)
        except SetupError as error:
            raise SetupError(f"In {place}.args: {error}") from None
        names = [INGRESS, *(model.deployment_name for model in settings.models)]
        for number, override in enumerate(application.deployments):
            scaling = override.autoscaling_config
            if isinstance(scaling, dict) and "target_ongoing_requests" not in scaling:
                logger.warning("%s.deployments[%d] has no target_ongoing_requests, so it is Ray's 2.", place, number)
            if override.name not in names:
                raise SetupError(
                    f"{place}.deployments[{number}] names {override.name!r}. The deployments are {', '.join(names)}."
                )
    if not found:
        raise SetupError(f"No application has `import_path: {IMPORT_PATH}`.")
    return found


def check_keys(given: dict[str, Any], known: Collection[str], place: str) -> None:
    for key in given:
        if key not in known:
            near = get_close_matches(str(key), known, n=1)
            advice = f"Did you mean {near[0]}?" if near else f"The keys there are {', '.join(known)}."
            raise SetupError(f"Unknown key {place}{key}. {advice}")
