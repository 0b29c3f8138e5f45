"""The host's end of a serial line to a board that runs the `harness`."""

from __future__ import annotations

import secrets
import struct
import time

import serial

from qir.errors import ToolError
from qir_backends.c.component.harness import ESCAPE, FLIP, HELLO, MAGIC, START, fnv

_POLL_SECONDS = 0.05
_HELLO_SECONDS = 0.5  # between greetings: many boards restart when their port is opened
_LONGEST_IDENTITY = 4096
_CHUNK_BYTES = 64  # to a write, so that the timeout does not depend on a sample's size
_SHOWN_BYTES = 40


class Link:
    """`timeout` is the most seconds for which the board may keep the host waiting."""

    def __init__(self, port: serial.SerialBase, timeout: float) -> None:
        self._port, self._timeout, self._tag = port, timeout, secrets.randbits(8)
        self._reply = self._heard = b""
        port.timeout, port.write_timeout = _POLL_SECONDS, timeout

    def greet(self) -> str:
        """The firmware's identity."""
        deadline = time.monotonic() + self._timeout
        while not self._send(HELLO, b"", min(_HELLO_SECONDS, self._timeout)):
            if time.monotonic() < deadline:
                continue
            heard = (
                f"sent {self._heard[-_SHOWN_BYTES:]!r}, and no answer"
                if self._heard
                else "sent nothing"
            )
            raise ToolError(
                f"the board on {self._port.name} {heard} in {self._timeout:g} s. Check the port "
                "and --baud, and that the firmware calls the `serve` function of "
                "--format 'c(harness=true)'"
            )
        (length,) = struct.unpack("<I", self._read(4))
        identity = self._read(min(length, _LONGEST_IDENTITY))
        self._close()
        return identity.decode(errors="replace")

    def request(self, command: int, data: bytes = b"", answer_bytes: int = 0) -> bytes:
        if not self._send(command, data, self._timeout):
            raise ToolError(
                f"the board did not take a request of {len(data):,} bytes. If it loses bytes, as a "
                "slow `read_byte` does, try a lower --baud at both ends"
            )
        answer = self._read(answer_bytes)
        self._close()
        return answer

    def _send(self, command: int, data: bytes, patience: float) -> bool:
        """Whether the reply has started. Anything before it, such as a banner, is passed over."""
        self._tag = (self._tag + 1) % 256
        head = bytes([command, self._tag])
        request = head + data
        for byte in (ESCAPE, START):
            request = request.replace(bytes([byte]), bytes([ESCAPE, byte ^ FLIP]))
        request = bytes([START]) + request
        for start in range(0, len(request), _CHUNK_BYTES):
            self._port.write(request[start : start + _CHUNK_BYTES])
        # What has been written may still wait in a buffer, at ten bits a byte.
        deadline = time.monotonic() + patience + 10 * len(request) / self._port.baudrate
        self._reply = MAGIC + head
        while not self._heard.endswith(self._reply):
            if time.monotonic() > deadline:
                return False
            self._heard = self._heard[-_SHOWN_BYTES:] + self._port.read(1)
        self._heard = b""
        if self._read(4) != struct.pack("<I", fnv(head + data)):
            raise ToolError("the line changed bytes on their way to the board; try a lower --baud")
        return True

    def _read(self, count: int) -> bytes:
        data, deadline = b"", time.monotonic() + self._timeout
        while len(data) < count:
            if more := self._port.read(count - len(data)):
                data, deadline = data + more, time.monotonic() + self._timeout
            elif time.monotonic() > deadline:
                raise ToolError(
                    f"the board fell silent for {self._timeout:g} s in the middle of a request. It "
                    "may have faulted, as with too small a stack or arena, or have been reset by a "
                    "watchdog. If the model is only slow, raise --timeout"
                )

        self._reply += data
        return data

    def _close(self) -> None:
        expected = struct.pack("<I", fnv(self._reply))
        if self._read(4) != expected:
            raise ToolError(
                "the board's answer was damaged. Try a lower --baud, and let nothing else write to "
                "the port, nor turn a newline into CR LF"
            )
