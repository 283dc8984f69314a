"""Turns prompts into checked requests: the tokenizer, chat templates and grammars. No torch."""
