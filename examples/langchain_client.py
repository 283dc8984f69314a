"""LangChain against `make serve`. Needs langchain-openai."""

import os

from langchain_openai import ChatOpenAI

url = os.getenv("OPENAI_BASE_URL", "http://127.0.0.1:8000/v1")
key = os.getenv("OPENAI_API_KEY", "none")
model = ChatOpenAI(base_url=url, api_key=key, model="smollm2", temperature=0, max_tokens=16)
print(model.invoke("What is the capital of France?").content)
