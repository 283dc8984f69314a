"""A Gradio chat in front of `make serve`. Needs gradio."""

import os

import gradio
from openai import OpenAI

client = OpenAI(
    base_url=os.getenv("OPENAI_BASE_URL", "http://127.0.0.1:8000/v1"),
    api_key=os.getenv("OPENAI_API_KEY", "none"),
)


def reply(message, history):
    messages = [{"role": turn["role"], "content": turn["content"]} for turn in history]
    messages.append({"role": "user", "content": message})
    text = ""
    for chunk in client.chat.completions.create(model="smollm2", messages=messages, max_tokens=256, stream=True):
        text += chunk.choices[0].delta.content or ""
        yield text


gradio.ChatInterface(reply, title="rayllm", analytics_enabled=False).launch(server_name="127.0.0.1")
