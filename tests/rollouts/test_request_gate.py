import asyncio

import pytest

from raywei.integrations.vllm.request_gate import RequestGate


async def settle():
    for _ in range(10):
        await asyncio.sleep(0)


@pytest.mark.parametrize("through", ["the engine", "ASGI"])
def test_a_swap_waits_for_a_running_stream_and_holds_the_next(through):
    async def main():
        gate, version, go_on = RequestGate(), [1], asyncio.Event()

        async def tokens():
            yield version[0]
            await go_on.wait()
            yield version[0]

        async def app(scope, receive, send):
            async for token in tokens():
                send(token)

        async def request():
            if through == "the engine":
                return [token async for token in gate.around_stream(tokens)()]
            await gate.around_app(app)({"type": "http", "method": "POST"}, None, (sent := []).append)
            return sent

        async def swap():
            async with gate.closed(5):
                await settle()
                version[0] += 1

        tasks = []
        for work in (request, swap, request):
            tasks.append(asyncio.create_task(work()))
            await settle()
        go_on.set()
        return await asyncio.gather(*tasks)

    assert asyncio.run(main()) == [[1, 1], None, [2, 2]]


def test_cancelled_failed_and_abandoned_requests_do_not_hold_up_a_swap():
    async def main():
        gate, closed = RequestGate(), []

        @gate.around_stream
        async def tokens(fails=False):
            try:
                yield 1 / (not fails)
                await asyncio.Event().wait()
            finally:
                closed.append(fails)

        async def request():
            return [token async for token in tokens()]

        with pytest.raises(ZeroDivisionError):
            await anext(tokens(fails=True))
        await anext(tokens())
        cancelled = asyncio.create_task(request())
        await settle()
        cancelled.cancel()
        async with gate.closed(5):
            return sorted(closed)

    assert asyncio.run(main()) == [False, False, True]


def test_a_held_request_does_not_slip_into_the_next_swap_and_a_health_check_is_never_held():
    async def main():
        gate, served = RequestGate(), []

        async def app(scope, receive, send):
            served.append(scope["method"])

        async with gate.closed(5):
            held = asyncio.create_task(gate.around_app(app)({"type": "http", "method": "POST"}, None, None))
            await settle()
        async with gate.closed(5):
            await gate.around_app(app)({"type": "http", "method": "GET"}, None, None)
            await settle()
            assert served == ["GET"]
        await held
        assert served == ["GET", "POST"]

    asyncio.run(main())
