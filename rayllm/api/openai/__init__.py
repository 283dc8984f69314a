"""OpenAI's dialect, with the extensions that vLLM made common."""
