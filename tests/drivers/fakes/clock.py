"""A clock that a test can move forward, for waits of many minutes."""

import time


class Clock:
    """Make it before anything that keeps a reference to `time.time` or `time.monotonic`."""

    def __init__(self, monkeypatch):
        self._skipped = 0.0
        for name in ("time", "monotonic"):
            real = getattr(time, name)
            monkeypatch.setattr(time, name, lambda real=real: real() + self._skipped)

    def skip(self, seconds):
        self._skipped += seconds

    def pass_minutes(self, minutes, trial, each=lambda: None):
        """Reconcile once a minute, after `each`. The backend does nothing else meanwhile."""
        for _ in range(minutes):
            self.skip(60)
            each()
            trial.observe()
            trial.make_calls()
