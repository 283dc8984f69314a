"""The deployment that speaks HTTP. It stays up while a model has no replica."""

from fastapi import FastAPI
from ray import serve
from ray.serve.handle import DeploymentHandle

from rayllm.api.app import create_app
from rayllm.deployments.remote_model import RemoteModel
from rayllm.deployments.settings import AppSettings
from rayllm.deployments.status import Monitor


@serve.ingress()
class Ingress:
    def __init__(self, settings: AppSettings, handles: list[DeploymentHandle]) -> None:
        monitor = Monitor()
        pairs = zip(settings.models, handles, strict=True)
        self.api = create_app([RemoteModel(*pair, monitor) for pair in pairs], settings.read_api_keys())

    async def __serve_build_asgi_app__(self) -> FastAPI:
        return self.api
