"""Streams a reply in asyncio, with no server."""

import asyncio

from rayllm import AsyncLLM, SamplingParams


async def main():
    async with AsyncLLM("HuggingFaceTB/SmolLM2-135M-Instruct") as llm:
        shown = 0
        async for output in llm.generate("The capital of France is", SamplingParams(temperature=0)):
            text = output.outputs[0].text
            print(text[shown:], end="", flush=True)
            shown = len(text)


asyncio.run(main())
