#!/bin/sh
# Streams a reply from `make serve`. The HTTP examples all heed OPENAI_BASE_URL and OPENAI_API_KEY.
curl --silent --fail-with-body --no-buffer "${OPENAI_BASE_URL:-http://127.0.0.1:8000/v1}/chat/completions" \
  --header "Authorization: Bearer ${OPENAI_API_KEY:-none}" \
  --header "Content-Type: application/json" \
  --data '{"model": "smollm2", "stream": true, "temperature": 0, "max_tokens": 16,
           "messages": [{"role": "user", "content": "What is the capital of France?"}]}'
