"""The models of users and of the audit log."""

from typing import Literal

from pydantic import Field

from fog_gateway.site.schemas.base import ApiSchema, NextCursor

Role = Literal["operator", "read-only"]


class Identity(ApiSchema):
    name: str
    role: Role


class User(Identity):
    created: float
    created_by: str


class UserWithToken(User):
    token: str = Field(description="Only its hash is stored, so it is not shown again.")


class AuditEntry(ApiSchema):
    number: int
    time: float
    user: str
    action: str = Field(description="Such as `verdict.confirm`, `asset.name` or `user.revoke`.")
    target: str = Field(description="The incident, asset, label or user that it changed.")
    detail: str


class AuditEntries(ApiSchema):
    items: list[AuditEntry]
    next: NextCursor
