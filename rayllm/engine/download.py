"""Finds the files of a model, a tokenizer or an adapter, and downloads those that are not here. No torch."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from pydantic import SecretStr

from rayllm.engine.progress import ProgressBar
from rayllm.errors import SetupError


def fetch(
    name: str, patterns: list[str], revision: str | None, download_dir: str | None, token: SecretStr | None = None
) -> Path:
    """Returns a local folder with the matching files of a folder, a URI or a model on the Hugging Face Hub."""
    if (folder := Path(name).expanduser()).is_dir():
        return folder
    if is_uri(name):
        from rayllm.engine.storage import mirror

        return mirror(name, patterns, revision, download_dir)
    from huggingface_hub import snapshot_download  # slow to import, and a folder needs none of it

    with hub_errors(name, revision):
        return Path(
            snapshot_download(
                name,
                allow_patterns=patterns,
                revision=revision,
                cache_dir=download_dir,
                token=token.get_secret_value() if token else None,
                tqdm_class=ProgressBar,
            )
        )


def is_uri(name: str) -> bool:
    return bool(re.match(r"\w+://", name))


@contextmanager
def hub_errors(name: str, revision: str | None) -> Iterator[None]:
    """Turns a failure of the hub's client into a `SetupError` with the cause, and with where else was looked."""
    from huggingface_hub import errors

    try:
        yield
    except (errors.HFValidationError, OSError) as error:  # its HTTP and offline errors are of this kind
        path = Path(name).expanduser().absolute()
        if path.is_file():
            raise SetupError(f"{path} is a file. Name the folder that holds config.json and the weights.") from error
        cause = describe_hub_error(error, name, revision or "main")
        raise SetupError(f"There is no folder {path}, and {cause}") from error


def describe_hub_error(error: BaseException, name: str, revision: str) -> str:
    from huggingface_hub import errors

    if isinstance(error, errors.HFValidationError):
        return f"{name!r} cannot be the name of a model on the hub."
    model = f"{name} at revision {revision}"
    if isinstance(error, errors.LocalEntryNotFoundError):  # it fell back on the cache
        error = error.__cause__ or error
    if isinstance(error, errors.OfflineModeIsEnabled):
        return f"the cache lacks {model}. HF_HUB_OFFLINE forbids a download."
    if not isinstance(error, errors.HfHubHTTPError):
        return f"{model} cannot be downloaded ({type(error).__name__}: {error!s:.120})."
    # A mirror or a proxy gives only a status, without the header from which the client tells these apart.
    status = error.response.status_code
    if isinstance(error, errors.GatedRepoError):
        advice = "It is gated: ask for access on its page, then set HF_TOKEN."
    elif isinstance(error, errors.RevisionNotFoundError):
        advice = "It has no such revision."
    elif isinstance(error, errors.RepositoryNotFoundError):
        advice = "There is no such model. If it is private, set HF_TOKEN."
    elif status in (401, 403):
        advice = "Check the name. If the model is gated or private, set HF_TOKEN."
    else:
        advice = "Check the name and the revision." if status == 404 else "Try again later."
    said = f" ({error.server_message:.100})" if error.server_message else ""
    return f"the hub answered HTTP {status}{said} for {model}. {advice}"
