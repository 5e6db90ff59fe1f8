"""The error type of the commands."""


class RunError(Exception):
    """A command cannot continue. The message names the cause and the remedy."""
