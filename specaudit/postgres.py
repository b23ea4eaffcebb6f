"""Reaching a guard's journal in PostgreSQL, and reading it as if it were a file.

A `postgresql://` URL is libpq's, with one more parameter: `schema` names the schema that holds the
journal, and is `specaudit` unless given.
"""

import errno
import re
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any
from urllib.parse import unquote

if TYPE_CHECKING:
    from psycopg import Connection

_SCHEME = re.compile(r"postgres(?:ql)?(?:\+\w+)?://", re.IGNORECASE)  # +driver is SQLAlchemy's
_PASSWORD = re.compile(r"(://[^:/]*):(.*)@", re.DOTALL)
_PASSWORD_PARAMETER = re.compile(r"(?<=password=)[^&]*")
_SCHEMA = re.compile(r"(?<=[?&])schema=([^&]*)&?")
# Without these, a server that has vanished from the network is waited for almost for ever.
_TIMEOUTS = {"connect_timeout": 10, "keepalives_idle": 10, "tcp_user_timeout": 30_000}


def is_postgres_url(path: object) -> bool:
    return isinstance(path, str) and _SCHEME.match(path) is not None


def without_password(url: str) -> str:
    return _PASSWORD.sub(r"\1@", _PASSWORD_PARAMETER.sub("...", url))


def schema_of(url: str) -> str:
    """The journal's schema, quoted for SQL."""
    name = unquote(found[1]) if (found := _SCHEMA.search(url)) else "specaudit"
    return '"' + name.replace('"', '""') + '"'


def connect(url: str) -> "Connection[Any]":
    """A connection that commits each statement. An `OSError` from here never shows the password."""
    try:
        import psycopg
    except ImportError as error:
        reason = f"a PostgreSQL URL needs the 'postgresql' extra, and libpq ({error})"
        raise OSError(errno.ENOSYS, reason) from None
    # The parser's own messages quote the URL, and it would take part of this password for a host.
    password = _PASSWORD.search(_PASSWORD_PARAMETER.sub("", url))
    address = _SCHEMA.sub("", _SCHEME.sub("postgresql://", url, 1)).rstrip("?&")
    try:
        if password and re.search("[@/]", password[2]):
            raise psycopg.ProgrammingError
        options: dict[str, Any] = _TIMEOUTS | psycopg.conninfo.conninfo_to_dict(address)
    except (psycopg.Error, UnicodeError):
        reason = "the URL is not valid; check its parameters, and percent-encode any @, / or %"
        raise OSError(errno.EINVAL, reason) from None
    try:
        options["client_encoding"] = "utf8"
        connection = psycopg.connect(autocommit=True, prepare_threshold=None, **options)
        connection.execute(f"SET search_path = {schema_of(url)}")
    except psycopg.Error as error:
        raise OSError(errno.EIO, reason_for(error)) from None
    return connection


def reason_for(error: Exception) -> str:
    """The first line of an error. The others may quote the statement, with its values."""
    return str(error).partition("\n")[0]


def journal_bytes(url: str) -> Iterator[bytes]:
    """The journal as it is at this moment, as JSON Lines. Any failure is an `OSError`."""
    with connect(url) as connection:
        import psycopg

        try:
            with connection.transaction(), connection.cursor("journal") as cursor:
                cursor.execute("SELECT line FROM journal ORDER BY position")
                while rows := cursor.fetchmany(2_000):
                    yield "".join([f"{line}\n" for (line,) in rows]).encode()
        except psycopg.errors.UndefinedTable:
            reason = f"this user finds no guard's journal in the schema {schema_of(url)}"
            raise OSError(errno.ENOENT, reason) from None
        except psycopg.Error as error:
            raise OSError(errno.EIO, reason_for(error)) from None
