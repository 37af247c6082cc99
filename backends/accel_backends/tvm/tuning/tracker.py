"""A client of TVM's RPC tracker. TVM's own waits for ever when the last worker has gone."""

from __future__ import annotations

import re
import socket
import struct
from dataclasses import dataclass
from typing import Any

from tvm.rpc import base

from accel.errors import AccelError

_FORM = re.compile(r"(?:\[(?P<ipv6>[0-9a-fA-F:.]+)\]|(?P<host>[\w.-]+)):(\d{1,5})(?:/([^\s:/]+))?")
ANSWER_SECONDS = 10
LEASE_SECONDS = 3


@dataclass(frozen=True)
class Tracker:
    host: str
    port: int
    key: str

    @classmethod
    def open(cls, text: str) -> Tracker:
        """Read "HOST:PORT/KEY", and check that it has workers. A tracker's only key is implied."""
        match = _FORM.fullmatch(text) if isinstance(text, str) else None
        if not match or not 0 < int(match[3]) < 2**16:
            raise AccelError(
                f'tracker must be "HOST:PORT/KEY", such as "127.0.0.1:9190/rack", not {text!r}. '
                "KEY is the workers' --key, and can be left out if they all have the same."
            )
        host, port, key = match["ipv6"] or match["host"], int(match[3]), match[4]
        try:
            keys = sorted(set(cls(host, port, "")._keys()))
        except OSError as error:
            raise AccelError(
                f"No RPC tracker answers at {host}:{port} ({error}). Check the address, or start "
                f"one with `python -m tvm.exec.rpc_tracker --host {host} --port {port}`."
            ) from error
        if not keys:
            raise AccelError(
                f"The tracker at {host}:{port} has no workers. Start one with `python -m "
                f"tvm.exec.rpc_server --host ADDRESS --tracker {host}:{port} --key {key or 'KEY'}`."
            )
        key = key or (keys[0] if len(keys) == 1 else None)
        if key is None or key not in keys:
            raise AccelError(
                f"The workers at {host}:{port} have the keys {', '.join(keys)}. Name one of "
                f'those, as in "{host}:{port}/{keys[0]}".'
            )
        return cls(host, port, key)

    def __str__(self) -> str:
        return f"{self.host}:{self.port}/{self.key}"

    def workers(self) -> int:
        """How many there are, busy or not. A tracker that is down has none."""
        try:
            return self._keys().count(self.key)
        except OSError:
            return 0

    def lease(self) -> list[Any] | None:
        """A worker's host, port and one-time key, or None if none comes free soon."""
        try:
            return self._ask([base.TrackerCode.REQUEST, self.key, "", 1], LEASE_SECONDS)
        except TimeoutError:
            return None

    def _keys(self) -> list[str]:
        servers = self._ask([base.TrackerCode.SUMMARY], ANSWER_SECONDS)["server_info"]
        return [server["key"].removeprefix("server:") for server in servers]

    def _ask(self, request: list[Any], patience: float) -> Any:
        magic = struct.pack("<i", base.RPC_TRACKER_MAGIC)
        with socket.create_connection((self.host, self.port), ANSWER_SECONDS) as connection:
            connection.sendall(magic)
            if base.recvall(connection, len(magic)) != magic:
                raise ConnectionError("something else listens there")
            connection.settimeout(patience)
            base.sendjson(connection, request)
            return base.recvjson(connection)[1]
