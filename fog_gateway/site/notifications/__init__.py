"""Sends incidents to webhooks, e-mail, syslog and chat services. docs/notifications.md describes it."""
