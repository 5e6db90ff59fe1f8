"""A second copy of the member directory. A gateway that started without one would forget its revocations."""

from contextlib import suppress
from pathlib import Path

from fog_gateway.membership.directory import SignedDirectory
from fog_gateway.settings import GatewaySettings
from wire.errors import WireError
from wire.storage.atomic_file import write_atomically
from wire.storage.damage import set_aside_file


def get_backup_path(settings: GatewaySettings) -> Path:
    return settings.state_directory / "directory.copy"


def repair_member_directory(settings: GatewaySettings) -> SignedDirectory | None:
    """Return the newer valid copy, or None if neither is valid. Set an invalid copy aside, and update the other.

    As in a running gateway, a directory that omits a revocation of the second copy is invalid.
    """
    assert settings.directory
    authorities_pem, errors = settings.tls.authority.read_bytes(), {}
    newest: SignedDirectory | None = None
    for path in (get_backup_path(settings), settings.directory):
        try:
            candidate = SignedDirectory.verify_and_decode(path.read_bytes(), authorities_pem)
            if newest is None or candidate.is_successor_of(newest):
                newest = candidate
        except (FileNotFoundError, WireError) as error:
            errors[path] = error
    if newest is None:
        return None
    for path in (get_backup_path(settings), settings.directory):
        with suppress(OSError):  # A gateway starts on a full disk too.
            if isinstance(errors.get(path), WireError):
                set_aside_file(path, errors[path])
            if path in errors or path.read_bytes() != newest.data:
                write_atomically(path, newest.data, 0o600)
    return newest
