from datetime import UTC, datetime, timedelta


def test_a_schedule_raises_a_pool_and_the_autoscaler_shrinks_it_afterwards(
    kube, make_adapter, autoscale
):
    adapter = make_adapter({"general": {"min": 1}})
    autoscaler = autoscale(adapter)
    autoscaler.wait_loops(1)

    # It began a minute ago, and has long enough left for the autoscaler to find its Nodes idle.
    now = datetime.now(UTC).replace(microsecond=0)
    start, end = now.replace(second=0) - timedelta(minutes=1), now + timedelta(seconds=15)
    cron, duration = f"{start.minute} {start.hour} * * *", f"{(end - start).seconds}s"
    schedule = {"cron": cron, "duration": duration, "min": 3}
    adapter.configure({"general": {"min": 1, "schedules": [schedule]}})

    def workers():
        return len(kube.nodes()) - 1

    autoscaler.until(lambda: workers() == 3, 30, "the schedule's Nodes")
    autoscaler.until(lambda: workers() == 1, 60, "the idle Nodes to go")
    autoscaler.wait_loops(4)

    assert len(adapter.wait_running("general", 1)) == workers()
    # Refused requests count too: the autoscaler was told the minimum, so it never asked.
    assert (
        min(entry["at"] for entry in adapter.db.history.find({"action": "delete"}))
        >= end.timestamp()
    )
    assert autoscaler.scale_ups() == []
    assert autoscaler.lost_loops() == []
