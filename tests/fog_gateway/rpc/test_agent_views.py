import asyncio
from dataclasses import replace

from fog_gateway.rpc import agent_views
from fog_gateway.rpc.agent_views import AgentViewPublisher, RoundSnapshot

AGENTS = frozenset({"a", "b", "c"})
IDLE = RoundSnapshot(b"head 1", b"roster", b"", is_open=False, accepting_agents=AGENTS)


async def collect_notifications(*snapshots):
    """Return the agents that receive a view after each snapshot. `None` waits for a view."""
    publisher, received_views = AgentViewPublisher(), asyncio.Queue()

    async def watch_agent(agent):
        async for view in publisher.watch_views(agent):
            received_views.put_nowait((agent, view.accepting))

    watch_tasks, notifications = [asyncio.create_task(watch_agent(agent)) for agent in AGENTS], []
    for snapshot in (IDLE, *snapshots):
        if snapshot:
            publisher.publish_snapshot(snapshot)
        awaited_views = [] if snapshot else [await asyncio.wait_for(received_views.get(), 60)]
        await asyncio.sleep(0)
        notifications.append(
            dict([*awaited_views, *(received_views.get_nowait() for _ in range(received_views.qsize()))])
        )
    for task in watch_tasks:
        task.cancel()
    return notifications[1:]


def test_change_notifies_only_affected_agents(monkeypatch):
    monkeypatch.setattr(agent_views, "DEFERRED_NOTIFY_SECONDS", 3600)
    opened = replace(IDLE, is_open=True, accepting_agents=AGENTS - {"a"})
    responded = replace(opened, accepting_agents=frozenset({"c"}))
    notifications = asyncio.run(
        collect_notifications(IDLE, opened, responded, opened, replace(IDLE, certificate=b"head 2"))
    )
    assert [set(step) for step in notifications] == [set(), {"b", "c"}, set(), {"b"}, AGENTS]


def test_agent_that_responded_gets_deferred_notification(monkeypatch):
    monkeypatch.setattr(agent_views, "DEFERRED_NOTIFY_SECONDS", 0)
    notifications = asyncio.run(collect_notifications(replace(IDLE, accepting_agents=AGENTS - {"a"}), None))
    assert (notifications[0] | notifications[1])["a"] is False
