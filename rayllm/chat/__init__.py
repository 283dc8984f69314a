"""Conversations, in no dialect: their prompts, and the reasoning and tool calls in their replies."""
