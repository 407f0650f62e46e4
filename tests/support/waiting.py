import time


def until(predicate, timeout=30, what=None):
    """Poll `predicate` and return its first truthy value."""
    __tracebackhide__ = True
    deadline = time.monotonic() + timeout
    pause = 0.02
    while not (value := predicate()):
        if time.monotonic() > deadline:
            raise AssertionError(f"waited {timeout} s for {what or predicate}; last got {value!r}")
        time.sleep(pause)
        pause = min(pause * 1.3, 0.25)
    return value
