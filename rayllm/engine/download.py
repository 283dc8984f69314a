"""Finds the files of a model, a tokenizer or an adapter, and downloads those that are not here. No torch."""

from pathlib import Path

from rayllm.engine.progress import ProgressBar
from rayllm.errors import SetupError


def fetch(name: str, patterns: list[str], revision: str | None, download_dir: str | None) -> Path:
    """Returns the folder of a model, downloading the matching files if it is on the hub."""
    if (folder := Path(name).expanduser()).is_dir():
        return folder
    from huggingface_hub import errors, snapshot_download  # slow to import, and a folder needs none of it

    try:
        return Path(
            snapshot_download(
                name,
                allow_patterns=patterns,
                revision=revision,
                cache_dir=download_dir,
                tqdm_class=ProgressBar,
            )
        )
    except errors.HFValidationError as error:
        raise SetupError(f"{name} is neither a folder nor the name of a model on the hub.") from error
    except errors.GatedRepoError as error:
        raise SetupError(f"{name} is gated. Ask for access on its hub page, then set HF_TOKEN.") from error
    except errors.RevisionNotFoundError as error:
        raise SetupError(f"{name} has no revision {revision}.") from error
    except errors.RepositoryNotFoundError as error:
        raise SetupError(
            f"{name} is neither a folder nor a model on the hub. If it is private, set HF_TOKEN."
        ) from error
    except (errors.LocalEntryNotFoundError, errors.HfHubHTTPError) as error:
        raise SetupError(
            f"{name} is not a folder, and is neither in the hub's cache nor to be had from the hub. "
            "Check the name, the network, HF_TOKEN and HF_HUB_OFFLINE."
        ) from error
