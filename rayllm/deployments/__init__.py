"""The Ray Serve application."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ray.serve import Application

__all__ = ["build_app", "build_llm"]

IMPORT_PATH = "rayllm.deployments:build_app"
INGRESS = "Ingress"  # the name of its deployment


def build_app(args: dict[str, Any]) -> "Application":
    """What a Serve config names as its `import_path`."""
    # Ray reads its environment when it is imported, and `local` has to set that first.
    from rayllm.deployments.application import build_application

    return build_application(args)


def build_llm(args: dict[str, Any]) -> "Application":
    """The same models with no HTTP, to bind into a deployment of your own. `LLMService` has the handle's methods."""
    from rayllm.deployments.application import build_service

    return build_service(args)
