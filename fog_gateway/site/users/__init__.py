"""The named tokens of a gateway's API, and the audit log of what their holders changed."""
