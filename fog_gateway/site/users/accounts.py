"""Users, each of whom has a role and one token. Every request reads the table, so a revocation is immediate."""

import hashlib
import re
import secrets
import time

from fog_gateway.site.schemas.users import Identity, Role, User, UserWithToken
from fog_gateway.site.users.database import UserDatabase
from wire.errors import WireError

MAX_USERS = 1000
TOKEN_FILE_USER = Identity(name="token-file", role="operator")
COMMAND_LINE_USER_NAME = "command-line"

_NAME_PATTERN = re.compile(r"[a-z0-9][a-z0-9._@-]{0,63}")
# Any role but `operator` is read-only, also in a damaged row.
_ROLE_SQL = "iif(role = 'operator', role, 'read-only')"


class InvalidUserError(WireError):
    """The name cannot be that of a user."""


class UserConflictError(WireError):
    """The name is taken, or there are MAX_USERS users."""


class UserAccounts:
    """Names are stored in lower case, so that two users cannot be confused in the audit log."""

    def __init__(self, database: UserDatabase) -> None:
        self._database = database

    def add_user(self, name: str, role: Role, created_by: str) -> UserWithToken:
        """Return the new user with its token. Raises InvalidUserError or UserConflictError."""
        if not _NAME_PATTERN.fullmatch(name := name.strip().lower()):
            raise InvalidUserError(
                f"{name[:80]!a} is not a valid user name.", hint="Use up to 64 letters, digits and the signs . _ @ -"
            )
        user = UserWithToken(name=name, role=role, created=time.time(), created_by=created_by, token=_generate_token())
        with self._database.open_transaction() as connection:
            if connection.execute("SELECT count(*) FROM users").fetchone()[0] >= MAX_USERS:
                raise UserConflictError(f"There are already {MAX_USERS:,} users.", hint="Revoke one first.")
            row = [name, role, user.created, created_by, _hash_token(user.token)]
            if (
                name in (TOKEN_FILE_USER.name, COMMAND_LINE_USER_NAME)
                or not connection.execute("INSERT OR IGNORE INTO users VALUES (?, ?, ?, ?, ?)", row).rowcount
            ):
                raise UserConflictError(f"The name {name} is taken.", hint="Choose another, or revoke that user.")
        return user

    def revoke_user(self, name: str) -> bool:
        """Delete the user `name`, and return whether there was one."""
        with self._database.open_transaction() as connection:
            return bool(connection.execute("DELETE FROM users WHERE name = ?", [name.lower()]).rowcount)

    def list_users(self) -> list[User]:
        with self._database.open_transaction() as connection:
            rows = connection.execute(f"SELECT name, {_ROLE_SQL}, created, created_by FROM users ORDER BY name")
            return [User(**dict(zip(User.model_fields, row, strict=True))) for row in rows]

    def find_by_token(self, token: str) -> Identity | None:
        with self._database.open_transaction() as connection:
            query = f"SELECT name, {_ROLE_SQL} FROM users WHERE token_hash = ?"
            row = connection.execute(query, [_hash_token(token)]).fetchone()
        return Identity(name=row[0], role=row[1]) if row else None


def _generate_token() -> str:
    return secrets.token_hex(32)


def _hash_token(token: str) -> bytes:
    """A token has 256 random bits, so it needs neither a salt nor a slow hash."""
    return hashlib.sha256(token.encode()).digest()
