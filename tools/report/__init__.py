"""The measurements of `federate` and `sweep`, as JSON and HTML."""
