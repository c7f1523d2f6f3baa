"""Talks to the Hugging Face Hub. Its client reads the token, the endpoint and offline mode from the environment."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from popcorn._errors import one_line
from popcorn._hub.source import SharingError, Source

_LISTING_SECONDS = 60
_THREADS = 8


def listing(source: Source) -> tuple[str, dict[str, int]]:
    """The commit that the revision names, and the size of each of its files."""
    from huggingface_hub import HfApi

    with _explained(source, "read"):
        info = HfApi().dataset_info(
            source.name, revision=source.revision, files_metadata=True, timeout=_LISTING_SECONDS
        )
        if not info.sha or any(file.size is None for file in info.siblings or ()):
            raise ValueError("the server gave no commit or no file sizes")
        return info.sha, {str(file.rfilename): int(file.size or 0) for file in info.siblings or ()}


def download(source: Source, commit: str, names: Sequence[str]) -> list[Path]:
    """Downloads into the client's cache, so that the next pull fetches only what is new."""
    from huggingface_hub import hf_hub_download

    def fetch(name: str) -> Path:
        return Path(hf_hub_download(source.name, name, repo_type="dataset", revision=commit))

    with _explained(source, "read"), ThreadPoolExecutor(_THREADS) as threads:
        return list(threads.map(fetch, names))


def propose(source: Source, files: Mapping[str, Path], title: str, description: str) -> str | None:
    """Opens a pull request and returns its address, or None if the dataset has these very files."""
    from huggingface_hub import CommitOperationAdd, HfApi

    with _explained(source, "write"):
        commit = HfApi().create_commit(
            source.name,
            [CommitOperationAdd(name, path) for name, path in files.items()],
            commit_message=title,
            commit_description=description,
            repo_type="dataset",
            create_pr=True,
        )
    return commit.pr_url


@contextlib.contextmanager
def _explained(source: Source, access: str) -> Iterator[None]:
    from huggingface_hub import constants, utils

    if constants.HF_HUB_OFFLINE:
        raise SharingError(f"cannot reach {source} while HF_HUB_OFFLINE is set; unset it, or give a folder as --repo")
    were_off = utils.are_progress_bars_disabled()
    utils.disable_progress_bars()  # there would be one for each small file
    try:
        yield
    except Exception as error:  # the classes depend on which HTTP library this version of the client uses
        raise SharingError(_explanation(error, source, access)) from error
    finally:
        if not were_off:
            utils.enable_progress_bars()


def _explanation(error: BaseException, source: Source, access: str) -> str:
    from huggingface_hub.errors import RevisionNotFoundError

    status = _status(error)
    if isinstance(error, RevisionNotFoundError):
        return f"{source.name} has no revision {source.revision or 'main'!r}; give a branch, tag, commit or refs/pr/N"
    if status in (401, 403, 404):
        return (
            f"{source.name} does not exist, or you may not {access} it (HTTP {status}); "
            f"check its name, and set HF_TOKEN to a token with {access} access"
        )
    if status == 429:
        return f"the Hub is limiting your requests to {source.name}; try again in a few minutes, with HF_TOKEN set"
    return f"cannot {access} {source} ({one_line(error)}); check the connection and try again"


def _status(error: BaseException | None) -> int | None:
    """The client wraps some HTTP errors in others."""
    if error is None:
        return None
    return getattr(getattr(error, "response", None), "status_code", None) or _status(error.__cause__)
