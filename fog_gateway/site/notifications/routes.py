"""The API's routes of the notification channels."""

from collections.abc import Sequence

from fastapi import APIRouter, HTTPException

from fog_gateway.site.http.access import Audit
from fog_gateway.site.notifications.channel import NotificationChannel
from fog_gateway.site.notifications.schemas import ChannelStatus


def create_notification_router(channels: Sequence[NotificationChannel]) -> APIRouter:
    router, channels_by_name = APIRouter(), {channel.settings.name: channel for channel in channels}

    @router.get("/api/notifications", name="notifications")
    def list_channels() -> list[ChannelStatus]:
        return [channel.get_status() for channel in channels]

    @router.post("/api/notifications/{name}/test", name="test_notification", status_code=202)
    def request_test(name: str, audit: Audit) -> ChannelStatus:
        """Send a test message. The channel's `test` changes once it was delivered or has failed."""
        if (channel := channels_by_name.get(name)) is None:
            raise HTTPException(404, "The gateway's settings have no such notification channel.")
        channel.request_test()
        audit.record("notification.test", target=name)
        return channel.get_status()

    return router
