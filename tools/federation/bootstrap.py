"""Creates a federation: its keys, a contract with its roster, and the genesis model."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from chain.keys import SigningKey
from chain.stores.store import ContentStore, open_store
from tools.federation.experiment import AgentShard, Experiment
from wire.service.shutdown import temporary_directory

if TYPE_CHECKING:
    from chain.ethereum.registry import Registry


@dataclass(frozen=True)
class ExternalServices:
    """Services that replace the embedded chain and store."""

    chain_url: str | None = None
    store_location: str | None = None
    funder_key: SigningKey | None = None


@dataclass(frozen=True, eq=False)
class Federation:
    experiment: Experiment
    registry: Registry
    store: ContentStore
    store_location: str
    owner_key: SigningKey
    gateway_keys: Mapping[str, SigningKey]  # by site
    directory: Path  # mode 0700; removed when the federation ends

    def get_site_name(self, address: str) -> str:
        return next((site for site, key in self.gateway_keys.items() if key.address == address), "owner")

    def get_updates_directory(self, shard: AgentShard) -> Path:
        return self.directory / shard.agent / "updates"


@contextmanager
def create_federation(experiment: Experiment, services: ExternalServices) -> Iterator[Federation]:
    # Imported here so that the baselines start before these slow imports.
    from chain.ethereum.registry import Registry, fund_accounts
    from tools.fleet.publish import publish_model

    with ExitStack() as stack:
        directory = Path(stack.enter_context(temporary_directory()))
        location = services.store_location or str(directory / "blocks")
        location = location if "://" in location else str(Path(location).absolute())
        store = open_store(location)
        store.check_available()
        chain_url = services.chain_url
        if chain_url is None:
            from tools.embedded import chain

            chain_url = stack.enter_context(chain.serve_chain())
        owner_key = SigningKey.generate_random()
        gateway_keys = {site: SigningKey.generate_random() for site in experiment.sites}
        gateway_addresses = [key.address for key in gateway_keys.values()]
        fund_accounts(chain_url, [owner_key.address, *gateway_addresses], services.funder_key)
        registry = Registry.deploy_contract(chain_url, owner_key, gateway_addresses)
        publish_model(registry, store, owner_key, experiment.genesis, experiment.validation)
        yield Federation(experiment, registry, store, location, owner_key, gateway_keys, directory)
