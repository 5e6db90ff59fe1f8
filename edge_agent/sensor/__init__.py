"""The sensor converts packets to feature rows. Payloads never leave this package."""
