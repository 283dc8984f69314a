"""Streams a reply from `make serve`, and then gets one that fits a schema."""

import os

from openai import OpenAI
from pydantic import BaseModel, Field


class Capital(BaseModel):
    city: str = Field(max_length=20)


client = OpenAI(
    base_url=os.getenv("OPENAI_BASE_URL", "http://127.0.0.1:8000/v1"),
    api_key=os.getenv("OPENAI_API_KEY", "none"),
)
ask = {
    "model": "smollm2",
    "temperature": 0,
    "messages": [{"role": "user", "content": "What is the capital of France?"}],
}

for chunk in client.chat.completions.create(**ask, max_tokens=16, stream=True):
    print(chunk.choices[0].delta.content, end="", flush=True)
print()
print(client.chat.completions.parse(**ask, response_format=Capital).choices[0].message.parsed)
