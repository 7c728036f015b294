from contextlib import ExitStack

import pytest


@pytest.fixture
def stack():
    with ExitStack() as opened:
        yield opened


@pytest.fixture
def serve(stack):
    """Runs the application that `build(**options)` returns, until the test ends."""
    from tests.envs.remote.servers import Running

    def start(build, *arguments, **options):
        running = Running(lambda: build(*arguments, **options))
        stack.callback(running.stop)
        return running

    return start


@pytest.fixture
def flaky(stack, monkeypatch):
    from tests.envs.remote.servers import FlakyProxy

    # A replay needs five calls in a row to get through. With waits of seconds, one run in twenty ran out of patience.
    monkeypatch.setattr("kit.envs.remote.http.LONGEST_WAIT", 0.05)

    def start(server, share=1 / 3):
        proxy = FlakyProxy(server.port, share)
        stack.callback(proxy.stop)
        return proxy

    return start
