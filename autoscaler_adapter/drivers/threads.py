"""Calling blocking SDKs from the event loop."""

import asyncio
import errno
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import ParamSpec, TypeVar

from autoscaler_adapter.drivers import resources

_P = ParamSpec("_P")
_T = TypeVar("_T")


async def blocking(function: Callable[_P, _T], /, *args: _P.args, **kwargs: _P.kwargs) -> _T:
    """Run `function` on a thread of its own, so that a hung call holds up no other, nor our exit.

    A thread cannot be cancelled: give each request a timeout, and each write its own `blocking`.
    """
    future: Future[_T] = Future()

    def run() -> None:
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(function(*args, **kwargs))
            except Exception as error:
                future.set_exception(error)

    try:
        threading.Thread(target=run, daemon=True).start()
    except RuntimeError:
        raise resources.shortage(errno.EAGAIN) from None
    try:
        return await asyncio.wrap_future(future)
    except asyncio.CancelledError:
        resources.abandon(future)
        raise
