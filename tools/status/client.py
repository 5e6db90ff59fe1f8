"""An HTTP client for the API of a gateway on the local host. Every failure raises WireError."""

from pydantic import TypeAdapter, ValidationError

from fog_gateway.settings import GatewaySettings
from fog_gateway.site.schemas import Device, Incidents, Site
from tools.status.local_client import LocalHttpClient
from wire.errors import WireError


class SiteApiClient:
    def __init__(self, settings: GatewaySettings) -> None:
        if (http := settings.http) is None:
            raise WireError("This gateway serves no API. Add `[http]` to its settings, and restart it.")
        self._client = LocalHttpClient("gateway", http, settings.token_file, settings.tls.certificate)

    def fetch_site(self) -> Site:
        return self._fetch_json("/api/site", Site)

    def fetch_devices(self) -> list[Device]:
        return self._fetch_json("/api/devices", list[Device])

    def fetch_incidents(self, limit: int) -> Incidents:
        return self._fetch_json(f"/api/incidents?limit={limit}", Incidents)

    def _fetch_json[ResponseT](self, path: str, response_type: type[ResponseT]) -> ResponseT:
        response = self._client.send_get(path)
        try:
            return TypeAdapter(response_type).validate_json(response.data)
        except ValidationError:
            raise WireError(
                f"{self._client.listen_address} returned an invalid body ({response.status}): {response.data[:200]!r}"
            ) from None
