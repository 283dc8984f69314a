"""Binds a model into a FastAPI deployment of your own: `serve run examples.compose:app`."""

from fastapi import FastAPI, HTTPException
from fastapi.responses import StreamingResponse
from ray import serve

from rayllm import RequestError
from rayllm.deployments import build_llm

api = FastAPI()


def question(text: str) -> dict:
    return {"messages": [{"role": "user", "content": text}], "temperature": 0, "max_tokens": 24}


@serve.deployment(max_ongoing_requests=1000, ray_actor_options={"num_cpus": 0.1})
@serve.ingress(api)
class Geography:
    def __init__(self, llm):
        self.llm = llm

    @api.get("/capital")
    async def capital(self, country: str) -> str:
        try:
            reply = await self.llm.chat.remote(question(f"What is the capital of {country}?"))
        except RequestError as error:
            raise HTTPException(400, f"The model refused the field {error.field}.") from None
        return reply["choices"][0]["message"]["content"]

    @api.get("/guide")
    async def guide(self, city: str) -> StreamingResponse:
        chunks = self.llm.options(stream=True).stream_chat.remote(question(f"What should I see in {city}?"))

        async def text():
            try:
                async for chunk in chunks:
                    yield chunk["choices"][0]["delta"].get("content") or ""
            finally:
                chunks.cancel()  # leaving the loop does not stop the model

        return StreamingResponse(text(), media_type="text/plain")


app = Geography.bind(build_llm({"models": [{"model": "HuggingFaceTB/SmolLM2-135M-Instruct"}]}))
