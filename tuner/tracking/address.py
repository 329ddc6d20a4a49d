"""Which MLflow store to use, and how to name it in messages without its password."""

import re
import sqlite3
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote

from tuner.core import settings

DEFAULT_EXPERIMENT = "tuner"
_SQLITE = "sqlite:///"


@dataclass(frozen=True)
class Address:
    uri: str  # empty for the embedded store
    database: Path | None  # the file, if the store is SQLite
    experiment: str = DEFAULT_EXPERIMENT

    @classmethod
    def of(cls, store: Path) -> "Address":
        uri, experiment = settings.tracking_uri(), settings.experiment_name() or DEFAULT_EXPERIMENT
        if uri is None:
            return cls("", store.resolve() / "mlflow.db", experiment)
        if uri.startswith(_SQLITE) and "?" not in uri:
            return cls(uri, Path(unquote(uri.removeprefix(_SQLITE))).resolve(), experiment)
        return cls(uri, None, experiment)

    @property
    def is_sql(self) -> bool:
        """Whether the URI names a database, and not a server."""
        return self.uri.startswith(("sqlite", "postgresql", "mysql", "mssql"))

    def __str__(self) -> str:
        return str(self.database) if self.database else re.split("[?#]", self._split()[0])[0]

    def scrub(self, text: str) -> str:
        """Someone else's message, without the URI's user, password and query."""
        if self.database:
            return text
        public, login = self._split()
        query = public.partition("?")[2]
        text = text.replace(self.uri, str(self)).replace(f"{login}@", "")
        # A parser that trips on a password's `/` or `#` quotes only a piece of it.
        secrets = {login, query, *re.split("[:/?#@=&]", login), *re.findall("=([^&]+)", query)}
        for secret in sorted(secrets | set(map(unquote, secrets)), key=len, reverse=True):
            if secret:
                text = re.sub(rf"(?<![^\W_]){re.escape(secret)}(?![^\W_])", "***", text)
        return text

    def _split(self) -> tuple[str, str]:
        """The URI without its login, and that login."""
        scheme, slashes, rest = self.uri.partition("://") if "://" in self.uri else ("", "", self.uri)
        login, _, place = rest.rpartition("@")
        if "?" in login:  # that @ may be inside a query's password, so nothing is safe to show
            return scheme + slashes + "***", rest
        return scheme + slashes + place, login


def sqlite_problem(error: sqlite3.Error) -> str:
    """The error, with the mend if it means that the file is damaged."""
    if not re.search("not a database|malformed|no such (table|column)|unsupported file format|not decode", str(error)):
        return str(error)
    return (
        f"{error}. The file is damaged: restore it from a backup, or move it aside and run the searches again, "
        "which reuse the trials in the journal"
    )
