"""The Hugging Face Hub: check access before training, and push with retries."""

import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple, TypeVar

import httpx
from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, constants, get_session
from huggingface_hub.errors import HfHubHTTPError, HFValidationError, OfflineModeIsEnabled, RepositoryNotFoundError
from huggingface_hub.utils import parse_ratelimit_headers, validate_repo_id
from tenacity import Retrying, retry_if_result, stop_after_attempt, wait_exponential

from kit.core.errors import KitError, say
from kit.core.redaction import is_credential
from kit.core.secrets import find_token
from kit.store.folder import files_in

T = TypeVar("T")

ATTEMPTS = 6
LONGEST_WAIT = 301  # The Hub counts requests in windows of five minutes.
SILENCE_SECONDS = 120
# Left by an earlier push, these would be loaded in place of the new files, or on top of them.
MODEL_FILES = ("model*.safetensors*", "adapter_*", "config.json", "generation_config.json", "merge.json")
NEW_TOKEN = "Make a token with write access at https://huggingface.co/settings/tokens, and set it as HF_TOKEN."
FREE_STORAGE = "Delete a repo that you no longer need, such as an old mirror. Freed space can take 36 hours to count."
_FULL = re.compile(r"storage (limit|quota)|exceeded .* storage", re.I)


def endpoint() -> str:
    """The Hub's address. The client reads HF_ENDPOINT only when it is imported."""
    return (os.environ.get("HF_ENDPOINT") or constants.ENDPOINT).rstrip("/")


def connect() -> HfApi:
    """A client that holds the user's token."""
    token = find_token()
    if token is None:
        raise KitError(f"No Hugging Face token was found. {NEW_TOKEN} On Colab or Kaggle, add it to the secrets.")
    if not all("!" <= character <= "~" for character in token):
        raise KitError("The Hugging Face token holds a space or another stray character. Copy it again.")
    return HfApi(endpoint=endpoint(), token=token)


def check_access(repo: str, *, private: bool = True) -> str:
    """Make sure that a push to `repo` will be allowed, and return its full id.

    An absent repo is created, empty: nothing else shows that a fine-grained token may create it.
    """
    try:
        validate_repo_id(repo)
    except HFValidationError:
        # The name is not repeated: it may be a token pasted in the wrong place.
        raise KitError(
            'The Hub repo\'s name is not valid. Write "user/name", in letters, digits, "-", "_" and ".".'
        ) from None
    api = connect()
    if repo == api.token:
        raise KitError('The token was given as the Hub repo\'s name. Name the repo as "user/name".')
    if "/" not in repo:
        repo = f"{retrying(api, repo, api.whoami)['name']}/{repo}"

    def check() -> bool | None:
        try:
            is_private = api.model_info(repo, timeout=SILENCE_SECONDS).private
        except RepositoryNotFoundError:
            api.create_repo(repo, private=private, exist_ok=True)
            is_private = private
        # A push's own first request: it needs write access, and for an empty file sends nothing.
        api.preupload_lfs_files(repo, [CommitOperationAdd("README.md", b"")])
        return is_private

    if not retrying(api, repo, check) and private:
        raise KitError(
            f"{repo} exists and is public, and a private repo was asked for. "
            "Choose another name, make it private in its settings, or push with private=False."
        )
    return repo


def push(
    repo: str, folders: dict[str, Path], *, card: str, files: Mapping[str, Path | bytes], private: bool = True
) -> str:
    """Upload in one commit, with `card` as README.md, and return the repo's URL.

    `folders` and `files` map paths in the repo ("" is its root) to local ones.
    """
    contents = {
        str(PurePosixPath(place, name)): folder / name for place, folder in folders.items() for name in files_in(folder)
    }
    superseded = [str(PurePosixPath(place, pattern)) for place in folders for pattern in MODEL_FILES]
    repo, api = check_access(repo, private=private), connect()
    commit(api, repo, {**contents, **files, "README.md": card.encode()}, superseded, "Upload with GRPO Kit")
    return f"{api.endpoint}/{repo}"


def commit(api: HfApi, repo: str, files: Mapping[str, Path | bytes], stale: list[str], message: str) -> None:
    """Add `files`, and delete any others that match the patterns in `stale`."""

    def attempt() -> None:
        # Listed anew, as an attempt whose answer was lost may have deleted them.
        others = {name for name in api.list_repo_files(repo) if name not in files}
        gone = {name for name in others for own in stale if PurePosixPath("/", name).match(f"/{own}")}
        additions = [CommitOperationAdd(name, content) for name, content in files.items()]
        api.create_commit(repo, [*additions, *map(CommitOperationDelete, gone)], commit_message=message)

    retrying(api, repo, attempt)


def retrying(api: HfApi, repo: str, action: Callable[[], T]) -> T:
    """Run `action`, again while its failure may pass. A lasting failure becomes a KitError that holds no token."""

    is_credential("hf_token", api.token)  # It may have come from the login's file.

    def attempt() -> T | _Failure:
        session = get_session()
        if session.timeout.read is None:  # The client's default is to wait on a dead connection for ever.
            session.timeout = httpx.Timeout(SILENCE_SECONDS)
        try:
            return action()
        except (httpx.HTTPError, OSError, RuntimeError, ValueError) as error:
            # Returned, so that the client's exception, whose request holds the token, is not chained to ours.
            return _diagnose(error, repo)

    def last(state: Any) -> Any:
        return state.outcome.result()

    outcome = Retrying(
        retry=retry_if_result(lambda outcome: isinstance(outcome, _Failure) and outcome.wait is not None),
        wait=lambda state: min(max(last(state).wait, wait_exponential()(state)), LONGEST_WAIT),
        stop=stop_after_attempt(ATTEMPTS),
        before_sleep=lambda state: say(f"{last(state).cause}. Trying again in {state.upcoming_sleep:.0f} s."),
        retry_error_callback=last,
    )(attempt)
    if isinstance(outcome, _Failure):
        raise KitError(f"{outcome.cause}. {outcome.remedy} The local files are untouched.")
    return outcome


class _Failure(NamedTuple):
    cause: str
    remedy: str
    wait: int | None = None  # The least seconds before another attempt. None where that cannot help.


def _diagnose(error: BaseException, repo: str) -> _Failure:
    while not isinstance(error, httpx.HTTPError | OfflineModeIsEnabled) and error.__cause__:
        error = error.__cause__  # Uploads and downloads wrap what they met.
    if isinstance(error, OfflineModeIsEnabled):
        return _Failure(f"{repo} cannot be reached in offline mode", "Unset HF_HUB_OFFLINE.")
    if isinstance(error, OSError) and error.errno and not isinstance(error, ConnectionError | TimeoutError):
        return _Failure(f"A local file for {repo} failed: {error}", "Check the path and the free space.")
    if _FULL.search(str(error)):
        return _Failure(f"The account's storage on the Hub is full, so {repo} takes no more", FREE_STORAGE)
    if not isinstance(error, HfHubHTTPError):
        cause = f"The connection to the Hub failed for {repo} ({type(error).__name__}: {error})"
        return _Failure(cause, "Check the network (on Kaggle, turn Internet on) and try again.", 0)
    status = error.response.status_code
    detail = f"{status}: {error.server_message}" if error.server_message else str(status)
    if status == 401:
        return _Failure(f"The Hub does not accept the token ({detail})", NEW_TOKEN)
    if status in (403, 404):
        return _Failure(f"The token may not write to {repo} ({detail})", f"Check the owner's name. {NEW_TOKEN}")
    after = error.response.headers.get("Retry-After", "")
    wait = int(after) if after.isdecimal() else 0
    if status == 429:
        window = parse_ratelimit_headers(error.response.headers)
        wait = max(wait, window.reset_in_seconds + 1 if window else 0)
        return _Failure(f"The Hub is limiting requests for {repo} ({detail})", "Try again in five minutes.", wait)
    if status == 408 or status >= 500:
        return _Failure(f"The Hub is failing for {repo} ({detail})", "Try again later.", wait)
    return _Failure(f"The Hub refused the request for {repo} ({detail})", "Mend what it names and try again.")
