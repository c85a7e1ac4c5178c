import itertools
import os
import socket
from contextlib import suppress

import pytest

# The system gives out ports from 32768 up, so nothing takes one of these before the test's job listens on it.
PORTS = itertools.count(20_000 + os.getpid() % 100 * 100)


@pytest.fixture
def free_port():
    for port in PORTS:
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise AssertionError("no port is free")
