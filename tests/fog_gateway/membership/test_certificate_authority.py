"""The name constraints, revocation and renewal of certificates, tested with real TLS handshakes."""

import ssl
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from cryptography import x509
from msgspec.structs import replace

from edge_agent.certificate_renewal import CertificateRenewer
from fog_gateway.membership import certificate_authority
from fog_gateway.membership.certificate_authority import (
    TEMPORARY_CREDENTIALS_DIRECTORY,
    TERM_SECONDS,
    CertificateAuthority,
    CertificateSubject,
    compute_term,
    encode_certificates,
    get_tls_paths,
)
from wire.errors import WireError
from wire.rpc.client import GatewayClient
from wire.settings.sections import GatewayEndpoint
from wire.tls import OWNER_IDENTITY, NodeIdentity, load_server_credentials

ROOT_AUTHORITY = CertificateAuthority.create_self_signed()
SITE_AUTHORITIES = {name: CertificateAuthority.create_self_signed(name) for name in ("a", "b")}
AGENT_IDENTITY = NodeIdentity("agent", "pi", "a")
GATEWAY_A_DNS_NAME = NodeIdentity.for_gateway("a").dns_name


def issue_credentials(directory, site, name):
    """Issue a certificate for an arbitrary `name` from the CA of `site`, chained to the root CA."""
    tls = get_tls_paths(directory)
    subject = CertificateSubject.for_node(
        NodeIdentity.for_gateway(site), certificate_authority.load_or_create_private_key(tls.key).public_key()
    )
    certificate = SITE_AUTHORITIES[site].issue_certificate(
        CertificateSubject(subject.common_name, name, subject.extended_key_usages, subject.public_key)
    )
    tls.authority.write_bytes(encode_certificates(ROOT_AUTHORITY.certificate, SITE_AUTHORITIES[site].certificate))
    tls.certificate.write_bytes(
        encode_certificates(certificate, ROOT_AUTHORITY.cross_sign(site, SITE_AUTHORITIES[site]))
    )
    return tls


def can_complete_handshake(client_tls, server_tls):
    """Return whether mutual TLS succeeds, with the client expecting gateway a."""
    grpc_server = grpc.server(ThreadPoolExecutor(1))
    port = grpc_server.add_secure_port("127.0.0.1:0", load_server_credentials(server_tls))
    grpc_server.start()
    with pytest.raises(WireError) as error_info:
        GatewayClient(GatewayEndpoint(name="a", dial=f"127.0.0.1:{port}"), client_tls).get_gateway_time()
    grpc_server.stop(None)
    return "Cannot reach" not in str(error_info.value)


def test_site_ca_is_valid_for_its_gateway_and_devices(tmp_path):
    server_tls = issue_credentials(tmp_path / "a", "a", x509.DNSName(GATEWAY_A_DNS_NAME))
    assert can_complete_handshake(
        issue_credentials(tmp_path / "b", "b", x509.DNSName("b.gateway.blockhfl")), server_tls
    )
    assert can_complete_handshake(
        SITE_AUTHORITIES["a"].issue_node_credentials(AGENT_IDENTITY, tmp_path / "pi"), server_tls
    )
    assert can_complete_handshake(ROOT_AUTHORITY.issue_node_credentials(OWNER_IDENTITY, tmp_path / "owner"), server_tls)


@pytest.mark.parametrize(
    "name",
    [
        x509.DNSName(GATEWAY_A_DNS_NAME),
        x509.DNSName("*.gateway.blockhfl"),
        x509.DNSName(AGENT_IDENTITY.dns_name),
        x509.DNSName(OWNER_IDENTITY.dns_name),
        x509.UniformResourceIdentifier(GATEWAY_A_DNS_NAME),
        x509.RFC822Name(GATEWAY_A_DNS_NAME),
    ],
    ids=str,
)
def test_site_ca_cannot_issue_names_of_other_sites(tmp_path, name):
    invalid_tls, valid_tls = (
        issue_credentials(tmp_path / "b", "b", name),
        issue_credentials(tmp_path / "a", "a", x509.DNSName(GATEWAY_A_DNS_NAME)),
    )
    assert not can_complete_handshake(invalid_tls, valid_tls)
    assert not can_complete_handshake(
        ROOT_AUTHORITY.issue_node_credentials(OWNER_IDENTITY, tmp_path / "owner"), invalid_tls
    )


@pytest.mark.parametrize("host", ["gw.example.org", "192.0.2.1", "2001:db8::1"])
def test_broker_certificate_is_valid_only_for_its_host(host, tmp_path):
    tls = CertificateAuthority.create_self_signed().issue_broker_credentials("a", host, tmp_path)
    server_context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    server_context.load_cert_chain(tls.certificate, tls.key)
    client_context = ssl.create_default_context(cafile=tls.authority)
    client_context.verify_flags |= ssl.VERIFY_X509_STRICT

    def perform_handshake(hostname):
        client_output, server_output = ssl.MemoryBIO(), ssl.MemoryBIO()
        client = client_context.wrap_bio(server_output, client_output, server_hostname=hostname)
        for endpoint in (client, server_context.wrap_bio(client_output, server_output, server_side=True)):
            with pytest.raises(ssl.SSLWantReadError):
                endpoint.do_handshake()
        client.do_handshake()

    perform_handshake(host)
    with pytest.raises(ssl.SSLCertVerificationError):
        perform_handshake("other.example.org")


def test_leftover_temporary_key_is_deleted_and_not_reused(tmp_path):
    leftover_key = ROOT_AUTHORITY.issue_node_credentials(
        OWNER_IDENTITY, tmp_path / TEMPORARY_CREDENTIALS_DIRECTORY
    ).key.read_bytes()
    with ROOT_AUTHORITY.issue_temporary_credentials(OWNER_IDENTITY, tmp_path) as tls:
        assert tls.key.read_bytes() != leftover_key
    assert list(tmp_path.iterdir()) == []


def test_revocation_list_covers_every_term():
    subject, other_subject = (
        CertificateSubject.for_node(AGENT_IDENTITY, certificate_authority.generate_private_key().public_key())
        for _ in range(2)
    )
    revoked_serials = {
        entry.serial_number for entry in x509.load_pem_x509_crl(SITE_AUTHORITIES["a"].build_revocation_list([subject]))
    }
    current_term = compute_term(time.time())
    for term in (0, current_term - 1, current_term, current_term + 7, 10 * current_term):
        assert SITE_AUTHORITIES["a"].issue_certificate(subject, term).serial_number in revoked_serials
        assert SITE_AUTHORITIES["a"].issue_certificate(other_subject, term).serial_number not in revoked_serials
    assert (
        SITE_AUTHORITIES["a"].issue_certificate(subject).not_valid_after_utc.timestamp()
        > time.time() + 2 * TERM_SECONDS
    )


def test_device_installs_only_newer_certificate_for_its_key(tmp_path, caplog):
    tls = SITE_AUTHORITIES["a"].issue_node_credentials(AGENT_IDENTITY, tmp_path)
    original_pem, next_term = tls.certificate.read_bytes(), compute_term(time.time()) + 1
    subject, renewer = (
        CertificateSubject.from_certificate(x509.load_pem_x509_certificate(original_pem)),
        CertificateRenewer(tls),
    )
    renewed_pem = encode_certificates(SITE_AUTHORITIES["a"].issue_certificate(subject, next_term))
    for payload in [
        b"",
        b"-----BEGIN noise",
        renewed_pem + renewed_pem,
        encode_certificates(CertificateAuthority.create_self_signed("a").issue_certificate(subject, next_term)),
        encode_certificates(
            SITE_AUTHORITIES["a"].issue_certificate(
                CertificateSubject.for_node(AGENT_IDENTITY, certificate_authority.generate_private_key().public_key()),
                next_term,
            )
        ),
        encode_certificates(
            SITE_AUTHORITIES["a"].issue_certificate(
                CertificateSubject.for_node(NodeIdentity("sensor", "pi", "a"), subject.public_key), next_term
            )
        ),
    ]:
        renewer.install_certificate(payload)
        assert tls.certificate.read_bytes() == original_pem
    assert "is not renewed" in caplog.text
    CertificateRenewer(replace(tls, certificate=tmp_path / "gone")).install_certificate(renewed_pem)
    for payload in (renewed_pem, original_pem):
        renewer.install_certificate(payload)
        assert tls.certificate.read_bytes() == renewed_pem
