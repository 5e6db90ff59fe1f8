"""The base class and the common types of the API's models."""

from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field

MAX_NOTE_CHARACTERS = 500
MAX_CURSOR = (1 << 63) - 1

Note = Annotated[str, Field(max_length=MAX_NOTE_CHARACTERS, description="The operator's reason.")]
NextCursor = Annotated[int | None, Field(description="`before` for the next page, if there is one.")]


class ApiSchema(BaseModel):
    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        alias_generator=lambda name: "class" if name == "attack" else name,
        populate_by_name=True,
        serialize_by_alias=True,
    )


class Host(ApiSchema):
    """The asset that has an IP or MAC address."""

    asset: str
    name: str | None = Field(description="The asset's `display_name`.")
