"""Runs OpenAI's batch files through the routes of the API, with no server."""
