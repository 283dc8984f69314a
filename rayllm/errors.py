"""The errors that rayllm raises on purpose. Each message says what to change."""


class SetupError(ValueError):
    """The settings, the checkpoint or the machine cannot give a working engine."""


class RequestError(ValueError):
    """One request is at fault, and `field` names where."""

    def __init__(self, message: str, field: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.field = field
        self.code = code


class UnknownModelError(RequestError):
    """No model has the name that a request gave."""


class OverloadedError(RuntimeError):
    """The model's queue is full. Try again."""


class EngineError(RuntimeError):
    """The engine has stopped, and cannot finish its requests."""


def some_of(names: list[str]) -> str:
    """For a message, which should not list a thousand tensors."""
    shown, rest = names[:8], names[8:]
    return ", ".join(shown) + (f" and {len(rest)} more" if rest else "")
