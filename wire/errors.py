"""Errors that a user can correct. Each message names the cause and the remedy."""


class BlockHflError(Exception):
    """The base class of user-facing errors. The message is `cause`, followed by `hint`, the remedy, if any."""

    def __init__(self, cause: str, *, hint: str | None = None) -> None:
        super().__init__(f"{cause} {hint}" if hint else cause)
        self.cause, self.hint = cause, hint


class WireError(BlockHflError):
    """A setting, a connection or a message cannot be used."""
