"""The Ray Serve application."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ray.serve import Application

__all__ = ["build_app"]

IMPORT_PATH = "rayllm.deployments:build_app"


def build_app(args: dict[str, Any]) -> "Application":
    """What a Serve config names as its `import_path`."""
    # Ray reads its environment when it is imported, and `local` has to set that first.
    from rayllm.deployments.application import build_application

    return build_application(args)
