"""A model's repository on the hub: who may write to it, what it holds, and the commit that changes it."""

import os
import re
import tempfile
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from huggingface_hub import CommitOperation, CommitOperationAdd, HfApi, constants, get_session, get_token
from huggingface_hub.errors import HfHubHTTPError, HFValidationError, RepositoryNotFoundError, RevisionNotFoundError
from huggingface_hub.hf_api import RepoSibling
from huggingface_hub.utils import validate_repo_id

from seetune.config.schema import HubSettings
from seetune.core.errors import ConfigError, PushError
from seetune.core.files import read_versioned
from seetune.core.manifest import MANIFEST, ListedFile

SLOWEST_BYTES_PER_SECOND = 100_000
_BRANCH = re.compile(r"(?![0-9a-f]{40}$)(?!.*\.\.)\w([\w.-]*\w)?", re.ASCII)
_A_TOKEN = "Run `hf auth login` with a token that may write, or set HF_TOKEN to one."
Result = TypeVar("Result")


@dataclass(frozen=True)
class Listing:
    """What a repository holds. The default is one that does not exist."""

    private: bool | None = None
    head: str | None = None
    has_branch: bool = False
    """If not, this is the main branch, from which the branch will start."""
    files: dict[str, RepoSibling] = field(default_factory=dict)


class Repository:
    """The target of a push. Making one checks its name and the token, and creates nothing."""

    def __init__(self, settings: HubSettings, folder: Path) -> None:
        self.settings, self.branch = settings, settings.hub_revision
        self.key = "export_hub_model_id" if settings.export_hub_model_id else "hub_model_id"
        name = self._valid_name(folder)
        if not _BRANCH.fullmatch(self.branch):
            raise ConfigError(f"'{self.branch}' is no plain name of a branch. Write one such as v2.", "hub_revision")
        if constants.is_offline_mode():
            raise ConfigError(f"Nothing can be pushed to {name} in offline mode. Unset HF_HUB_OFFLINE.")
        self._token = (settings.hub_token or get_token() or "").strip()
        if not re.fullmatch(r"[!-~]+", self._token):
            problem = "The token holds spaces or other odd characters" if self._token else "There is no token"
            raise ConfigError(f"{problem}, so nothing can be pushed to {name}. {_A_TOKEN}")
        self._api = HfApi(token=self._token)
        self._user = self._asked(self._whoami)
        self.name = name if "/" in name else f"{self._user['name']}/{name}"
        self.url = f"{self._api.endpoint}/{self.name}"
        if (refusal := self._why_not_writable()) and not self._asked(self._has_own_grant):
            raise ConfigError(refusal)
        if self.branch != "main" and self.branch in self._asked(self._tags):
            raise ConfigError(f"{self.branch} is a tag of {self.name}. Name a branch.", "hub_revision")

    def listing(self) -> Listing:
        """Returns what the repository holds now. It refuses a public one, unless that is asked for."""
        found = self._asked(self._listing)
        if found.private is False and self.settings.hub_private_repo:
            raise ConfigError(
                f"{self.name} is public. To publish the model to everyone, set hub_private_repo: false. Otherwise name "
                "another repository.",
                self.key,
            )
        return found

    def pushed_earlier(self, listing: Listing) -> set[str]:
        """Returns the files that a push of ours wrote, and that are unchanged. Its manifest is in the repository."""

        def find() -> set[str]:
            with tempfile.TemporaryDirectory() as cache:

                def fetched(name: str) -> Path:
                    return Path(self._api.hf_hub_download(self.name, name, revision=listing.head, cache_dir=cache))

                def is_unchanged(name: str, entry: dict[str, Any]) -> bool:
                    if large := listing.files[name].lfs:
                        return large.sha256 == entry.get("sha256")
                    return ListedFile.model_validate(entry).matches(fetched(name))

                listed = read_versioned(fetched(MANIFEST)).get("files", {})
                if not listed or any("sha256" not in entry for entry in listed.values()):
                    return set()  # another program has uploaded a folder of ours
                return {MANIFEST, *(n for n, entry in listed.items() if n in listing.files and is_unchanged(n, entry))}

        return self._asked(find) if MANIFEST in listing.files else set()

    def create(self) -> Listing:
        """Creates the repository and the branch where they are missing, and returns what is there."""
        found = self.listing()
        if found.private is None:
            self._asked(lambda: self._api.create_repo(self.name, private=self.settings.hub_private_repo, exist_ok=True))
            found = self.listing()
        if not found.has_branch and self.branch != "main":
            self._asked(lambda: self._api.create_branch(self.name, branch=self.branch, exist_ok=True))
            found = self.listing()
        return found

    def commit(self, operations: Sequence[CommitOperation], parent: str | None) -> str:
        """Makes one commit on top of `parent`, and returns its hash."""
        added = [operation for operation in operations if isinstance(operation, CommitOperationAdd)]
        size = sum(operation.upload_info.size for operation in added)
        # The two steps are apart, so that an upload which was given up cannot be committed later.
        self._asked(
            lambda: self._api.preupload_lfs_files(self.name, added, revision=self.branch, free_memory=False), size
        )
        self.listing()  # it may have been made public meanwhile
        message = self.settings.commit_message
        return self._asked(
            lambda: (
                self._api.create_commit(
                    self.name, operations, commit_message=message, revision=self.branch, parent_commit=parent
                ).oid
            ),
            min(size, 10**7),  # the small files travel in the commit itself
        )

    def _valid_name(self, folder: Path) -> str:
        name = (self.settings.hub_model_id or Path(os.path.normpath(folder.absolute())).name).strip()
        try:
            validate_repo_id(name)
        except HFValidationError:
            what = "is" if self.settings.hub_model_id else "is the name of the folder, and"
            raise ConfigError(
                f"'{name}' {what} not allowed as a repository. Write owner/name, with letters, digits, '-', '_' and "
                "'.', and without the hub's address.",
                self.key,
            ) from None
        return name

    def _whoami(self) -> dict[str, Any]:
        try:
            return self._api.whoami()
        except HfHubHTTPError as error:
            if error.response.status_code == 401:
                raise ConfigError(f"{self._api.endpoint} does not accept the token. {_A_TOKEN}") from None
            raise

    def _why_not_writable(self) -> str | None:
        user, owner = self._user["name"], self.name.partition("/")[0]
        token = (self._user.get("auth") or {}).get("accessToken") or {}
        if token.get("role") == "read":
            return f"The token of {user} may only read, so nothing can be pushed to {self.name}. {_A_TOKEN}"
        if token.get("role") == "fineGrained":
            for scope in (token.get("fineGrained") or {}).get("scoped", ()):
                applies = str(scope["entity"].get("name")).lower() in (owner.lower(), self.name.lower())
                if applies and any(re.fullmatch(r"repo\.(.+\.)?write", one) for one in scope["permissions"]):
                    return None
            return f"The token of {user} has no permission to write to {self.name}. {_A_TOKEN}"
        owners = [user, *(one["name"] for one in self._user.get("orgs", ()) if one.get("roleInOrg") != "read")]
        if owner.lower() not in map(str.lower, owners):
            return f"{self.key}: {user} cannot write to the repositories of {owner}. Name one of {' or '.join(owners)}."
        return None

    def _has_own_grant(self) -> bool:
        """An organization may open single repositories to a member, which `whoami` does not tell."""
        try:
            self._api.auth_check(self.name, write=True)
        except HfHubHTTPError:
            return False
        return True

    def _tags(self) -> list[str]:
        try:
            return [tag.name for tag in self._api.list_repo_refs(self.name).tags]
        except RepositoryNotFoundError:
            return []

    def _listing(self) -> Listing:
        for revision in (self.branch, None):
            try:
                info = self._api.model_info(self.name, revision=revision, files_metadata=True)
            except RevisionNotFoundError:
                continue
            except RepositoryNotFoundError:
                break
            files = {file.rfilename: file for file in info.siblings or ()}
            return Listing(bool(info.private), info.sha, revision is not None, files)
        return Listing()

    def _asked(self, call: Callable[[], Result], size: int = 0) -> Result:
        """Returns the result of a call that sends `size` bytes. By itself, the hub's client would wait for ever."""
        answer: Future[Result] = Future()

        def work() -> None:
            try:
                answer.set_result(call())
            except Exception as error:
                answer.set_exception(error)

        seconds = self.settings.hub_timeout + size / SLOWEST_BYTES_PER_SECOND
        session = get_session()
        usual, session.timeout = session.timeout, self.settings.hub_timeout
        try:
            threading.Thread(target=work, name="seetune-push", daemon=True).start()
            return answer.result(seconds)
        except ConfigError:
            raise
        except Exception as error:  # the errors of the client, of its connections and of Xet share no other base class
            cause = _described(error) if answer.done() else f"no answer within {seconds:,.0f} s (see hub_timeout)"
            raise PushError(f"{self._api.endpoint} failed: {cause.replace(self._token, '***')}.") from None
        finally:
            session.timeout = usual


def _described(error: BaseException) -> str:
    """A signed upload address is a secret too, so addresses lose their queries."""
    text = " ".join(str(error).split()) or type(error).__name__
    if isinstance(error, RuntimeError) and error.__cause__:  # it says only which file
        text += f" {_described(error.__cause__)}"
    return re.sub(r"(https?://[^\s?]+)\?[^\s']+", r"\1", text).rstrip(".")
