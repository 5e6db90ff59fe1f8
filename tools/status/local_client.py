"""An HTTP client for a service on the local host. Every failure raises WireError."""

from ipaddress import ip_address
from pathlib import Path

import urllib3
from cryptography import x509
from cryptography.hazmat.primitives.hashes import SHA256

from wire.errors import WireError
from wire.http.token import read_token
from wire.settings.sections import ListenerSettings

REQUEST_TIMEOUT_SECONDS = 10


class ServiceNotRunningError(WireError):
    """The service has never started, or does not listen."""


class LocalHttpClient:
    """`default_certificate` is the one that the service uses if `http` names none."""

    def __init__(self, role: str, http: ListenerSettings, token_file: Path, default_certificate: Path | None) -> None:
        if not token_file.exists():
            raise ServiceNotRunningError(f"There is no {token_file}. Start the {role}, which creates it.")
        self.listen_address, self._role, self._token = http.listen, role, read_token(token_file)
        host, port = http.address
        if ip_address(host).is_unspecified:
            host = "::1" if ":" in host else "127.0.0.1"
        self._pool = urllib3.HTTPConnectionPool(host, port)
        if http.uses_tls and (path := http.certificate or default_certificate):
            # Pin the certificate's fingerprint instead of verifying its names and issuer.
            try:
                fingerprint = x509.load_pem_x509_certificate(path.read_bytes()).fingerprint(SHA256()).hex()
            except ValueError:
                raise WireError(f"{path} must be a PEM certificate.") from None
            self._pool = urllib3.HTTPSConnectionPool(host, port, cert_reqs="NONE", assert_fingerprint=fingerprint)

    def send_get(self, path: str) -> urllib3.BaseHTTPResponse:
        role, address, headers = self._role, self.listen_address, {"Authorization": f"Bearer {self._token}"}
        try:
            response = self._pool.request("GET", path, headers=headers, retries=False, timeout=REQUEST_TIMEOUT_SECONDS)
        except urllib3.exceptions.SSLError:
            raise WireError(
                f"The server at {address} does not have this {role}'s certificate. Check `http.listen`."
            ) from None
        except urllib3.exceptions.HTTPError as error:
            is_refused = isinstance(error, urllib3.exceptions.NewConnectionError)
            error_type = ServiceNotRunningError if is_refused else WireError
            raise error_type(f"Cannot reach the {role}'s API at {address}. Start the {role}.") from None
        if response.status == 401:
            raise WireError(f"The {role} refuses the token in its file. Restart it, so that it reads the file.")
        return response
