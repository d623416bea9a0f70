"""The ports that a case's servers get."""

import socket
from unittest import mock

from atom_backend.tools.accuracy.servers import LOOPBACK, free_port


def test_no_connection_can_take_a_port_that_sglang_derives_from_ours():
    assert max(free_port() for _ in range(200)) + 300 < 32_768  # where Linux starts, by default


def test_a_port_in_use_is_passed_over():
    with socket.create_server((LOOPBACK, 0)) as taken:
        spare = free_port()
        with mock.patch("secrets.choice", side_effect=[taken.getsockname()[1], spare]):
            assert free_port() == spare
