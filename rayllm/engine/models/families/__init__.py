"""A family is a function from `config.json` to an `Architecture`."""
