import asyncio

import pytest

from autoscaler_adapter.drivers import all_of


async def fails():
    await asyncio.sleep(0)
    raise KeyError


async def test_the_first_failure_cancels_the_others_and_a_later_timeout_is_still_one():
    never = asyncio.Future()

    async def hangs():
        await never

    with pytest.raises(KeyError):
        await all_of([hangs(), fails()])
    assert never.cancelled()
    assert not asyncio.current_task().cancelling()
    with pytest.raises(TimeoutError):
        async with asyncio.timeout(0):
            await asyncio.Future()
