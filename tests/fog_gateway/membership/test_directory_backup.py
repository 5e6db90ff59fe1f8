from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from fog_gateway.membership import directory_backup
from fog_gateway.membership.certificate_authority import CertificateAuthority, encode_certificates, get_tls_paths
from fog_gateway.membership.directory import MemberDirectory


def write_copies(directory, serial, revoked):
    """Write `directory`, and a second copy of serial 2 that revokes pi. Return the settings."""
    authority, tls = CertificateAuthority.create_self_signed(), get_tls_paths(directory)
    tls.authority.write_bytes(encode_certificates(authority.certificate))
    for name, fields in {"directory": (serial, revoked), "directory.copy": (2, ("pi",))}.items():
        member_directory = MemberDirectory(serial=fields[0], gateways=(), devices=(), revoked=fields[1])
        (directory / name).write_bytes(member_directory.sign_with(authority).data)
    return SimpleNamespace(directory=directory / "directory", state_directory=directory, tls=tls)


@pytest.mark.parametrize(("serial", "revoked", "expected_serial"), [(1, (), 2), (3, ("pi",), 3), (3, (), 2)])
def test_newer_copy_wins_unless_it_omits_a_revocation(tmp_path, serial, revoked, expected_serial):
    result = directory_backup.repair_member_directory(write_copies(tmp_path, serial, revoked))
    assert (result.member_directory.serial, result.member_directory.revoked) == (expected_serial, ("pi",))
    assert (tmp_path / "directory").read_bytes() == (tmp_path / "directory.copy").read_bytes() == result.data


def test_newer_copy_is_returned_on_a_full_disk(tmp_path, monkeypatch):
    monkeypatch.setattr(directory_backup, "write_atomically", Mock(side_effect=OSError))
    assert directory_backup.repair_member_directory(write_copies(tmp_path, 1, ())).member_directory.revoked == ("pi",)
