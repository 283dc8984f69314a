"""Answers a question from a folder of documents, with the models of configs/rag.yaml.

python examples/rag.py FOLDER "QUESTION"
"""

import os
import sys
import textwrap
from pathlib import Path

import numpy as np
from openai import OpenAI

client = OpenAI(
    base_url=os.getenv("OPENAI_BASE_URL", "http://127.0.0.1:8000/v1"),
    api_key=os.getenv("OPENAI_API_KEY", "none"),
)


def embed(texts):
    options = {"model": "embedder", "extra_body": {"truncate_prompt_tokens": -1}}
    replies = (client.embeddings.create(input=texts[at : at + 256], **options) for at in range(0, len(texts), 256))
    return np.array([item.embedding for reply in replies for item in reply.data])


def read(path):
    try:
        return path.read_text("utf-8-sig")
    except UnicodeDecodeError:
        sys.exit(f"{path} is not UTF-8. Save it as that.")


folder, question = sys.argv[1:]
passages = [
    (path.name, passage)
    for path in sorted(Path(folder).rglob("*"))
    if path.suffix.lower() in (".md", ".txt") and path.is_file()
    for paragraph in read(path).split("\n\n")
    for passage in textwrap.wrap(paragraph, 600)
]
if not passages:
    sys.exit(f"{folder} is not a folder with text in .md or .txt files.")

similarities = embed([text for _, text in passages]) @ embed([question])[0]
candidates = [passages[index] for index in np.argsort(-similarities)[:16]]

body = {"model": "reranker", "query": question, "documents": [text for _, text in candidates], "top_n": 2}
best = [candidates[result["index"]] for result in client.post("/rerank", body=body, cast_to=object)["results"]]

context = "\n\n".join(text for _, text in best)
messages = [{"role": "user", "content": f"Context:\n{context}\n\nQuestion: {question}"}]
reply = client.chat.completions.create(model="smollm2", messages=messages, temperature=0, max_tokens=48)
print(reply.choices[0].message.content)
print("Sources:", ", ".join(dict.fromkeys(name for name, _ in best)))
