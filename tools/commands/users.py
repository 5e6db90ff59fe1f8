"""`blockhfl user`: commands that manage the tokens of a gateway's API and dashboard. The gateway may be running."""

import getpass
import os
from contextlib import closing, suppress
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING

import click

from tools.commands.options import PATH_TYPE

if TYPE_CHECKING:
    from fog_gateway.site.schemas.users import Role
    from fog_gateway.site.users.database import UserDatabase


def _open_database() -> UserDatabase:
    from fog_gateway.settings import GatewaySettings
    from fog_gateway.site.users.database import UserDatabase
    from wire.settings import loader

    context = click.get_current_context()
    if not (path := context.obj).is_file():
        raise click.UsageError(f"There is no {path}. Name the gateway's file: blockhfl user --settings FILE ...")
    settings = loader.load_settings(path, GatewaySettings, os.environ)
    return context.with_resource(closing(UserDatabase(settings.state_directory)))


def _record_change(database: UserDatabase, action: str, name: str, detail: str = "") -> None:
    from fog_gateway.site.users.accounts import COMMAND_LINE_USER_NAME
    from fog_gateway.site.users.audit_log import AuditedChange, AuditLog

    with suppress(OSError):  # A container's user may have no name.
        detail = f"{detail} (as the system user {getpass.getuser()})".strip()
    AuditLog(database).add_entries(COMMAND_LINE_USER_NAME, [AuditedChange(action, name, detail)])


def _format_time(seconds: float) -> str:
    return datetime.fromtimestamp(seconds).astimezone().isoformat(timespec="seconds")


@click.group()
@click.option(
    "--settings", "settings_path", type=PATH_TYPE, default="gateway.toml", help="The gateway's settings file."
)
@click.pass_context
def user(context: click.Context, settings_path: Path) -> None:
    """Manage who may use a gateway's dashboard and API."""
    context.obj = settings_path


@user.command(name="add")
@click.argument("name")
@click.option(
    "--role",
    type=click.Choice(["read-only", "operator"]),
    default="read-only",
    help="Only an operator changes anything.",
)
def add_user(name: str, role: Role) -> None:
    """Add a user, and print its token. The token is not shown again."""
    from fog_gateway.site.users.accounts import COMMAND_LINE_USER_NAME, UserAccounts

    with (database := _open_database()).open_transaction():
        new_user = UserAccounts(database).add_user(name, role, COMMAND_LINE_USER_NAME)
        _record_change(database, "user.add", new_user.name, role)
    click.echo(f"Added {new_user.name} with the role {role}. This is its token:", err=True)
    click.echo(new_user.token)


@user.command(name="list")
def list_users() -> None:
    """Show each user's name and role, and who added it when."""
    from fog_gateway.site.users.accounts import UserAccounts

    for entry in UserAccounts(_open_database()).list_users():
        click.echo(f"{entry.name}\t{entry.role}\t{_format_time(entry.created)}\t{entry.created_by}")


@user.command(name="revoke")
@click.argument("name")
def revoke_user(name: str) -> None:
    """Remove a user. Its token is refused from the next request on."""
    from fog_gateway.site.users.accounts import UserAccounts

    with (database := _open_database()).open_transaction():
        if not (name.isascii() and UserAccounts(database).revoke_user(name)):
            raise click.ClickException(f"There is no user {name!a}. `blockhfl user list` shows them.")
        _record_change(database, "user.revoke", name.lower())
    click.echo(f"Revoked {name.lower()}.", err=True)


@user.command(name="audit")
@click.option("--limit", type=click.IntRange(1, 1 << 30), default=50, help="The number of latest entries.")
def print_audit_log(limit: int) -> None:
    """Show who changed what, oldest first."""
    from fog_gateway.site.users.audit_log import AuditLog

    for entry in reversed(AuditLog(_open_database()).list_entries(limit=limit).items):
        # A detail has text from users and devices, so `repr` escapes terminal control characters.
        cells = (repr(text)[1:-1] for text in (entry.user, entry.action, entry.target, entry.detail))
        click.echo("\t".join([_format_time(entry.time), *cells]))


COMMANDS = (user,)
