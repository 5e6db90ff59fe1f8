"""EIP-712 digests of flat structs. eth_account is not used because importing it takes a second."""

from functools import cache, lru_cache

from eth_hash.auto import keccak

from chain.keys import Address

_DOMAIN_TYPE = "EIP712Domain(string name,string version,uint256 chainId,address verifyingContract)"

StructMember = int | str | bytes | tuple[Address, ...]


def compute_typed_digest(chain_id: int, contract: Address, struct_type: str, *members: StructMember) -> bytes:
    """Return the digest to sign. `struct_type` is an EIP-712 type string, such as `Mail(address to,string text)`."""
    return keccak(b"\x19\x01" + _compute_domain_separator(chain_id, contract) + _hash_struct(struct_type, *members))


@lru_cache(8)
def _compute_domain_separator(chain_id: int, contract: Address) -> bytes:
    return _hash_struct(_DOMAIN_TYPE, "Block-HFL", "1", chain_id, contract)


@cache
def _parse_struct_type(struct_type: str) -> tuple[bytes, list[str]]:
    """Return the type hash and the member types."""
    return keccak(struct_type.encode()), [member.split()[0] for member in struct_type.partition("(")[2].split(",")]


def _hash_struct(struct_type: str, *members: StructMember) -> bytes:
    type_hash, member_types = _parse_struct_type(struct_type)
    words = (_encode_member(member_type, member) for member_type, member in zip(member_types, members, strict=True))
    return keccak(type_hash + b"".join(words))


def _encode_member(member_type: str, member: StructMember) -> bytes:
    if isinstance(member, int):
        return member.to_bytes(32)
    if isinstance(member, bytes):
        return keccak(member)
    if isinstance(member, str):
        return int(member, 16).to_bytes(32) if member_type == "address" else keccak(member.encode())
    return keccak(b"".join(_encode_member("address", address) for address in member))
