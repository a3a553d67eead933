"""An HTTP server on loopback, in a process of its own, that enforces a rate and a concurrency."""

import asyncio
import json
import subprocess
import sys
import time
from collections import deque
from contextlib import contextmanager, suppress


@contextmanager
def limited_server(per_second=10**9, at_once=10**9, seconds=0.01):
    """Yields its URL. /counts says how many calls it has served and rejected."""
    command = [sys.executable, __file__, *map(str, (per_second, at_once, seconds))]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            yield f"http://127.0.0.1:{int(server.stdout.readline())}"
        finally:
            server.kill()


class _Server:
    def __init__(self, per_second, at_once, seconds):
        self.per_second, self.at_once, self.seconds = per_second, at_once, seconds
        self.counts = {"served": 0, "rejected": 0}
        self.recent, self.in_flight = deque(), 0

    async def answer(self, path):
        if path == b"/counts":
            return "200 OK", self.counts
        now = time.monotonic()
        while self.recent and self.recent[0] <= now - 1:
            self.recent.popleft()
        if len(self.recent) >= self.per_second or self.in_flight >= self.at_once:
            self.counts["rejected"] += 1
            return "429 Too Many Requests\r\nRetry-After: 1", {}
        self.recent.append(now)
        self.in_flight += 1
        await asyncio.sleep(self.seconds)
        self.in_flight -= 1
        self.counts["served"] += 1
        return "200 OK", {}

    async def converse(self, reader, writer):
        with suppress(asyncio.IncompleteReadError, ConnectionError):
            while head := await reader.readuntil(b"\r\n\r\n"):
                status, body = await self.answer(head.split()[1])
                text = json.dumps(body)
                writer.write(
                    f"HTTP/1.1 {status}\r\nContent-Length: {len(text)}\r\n\r\n{text}".encode()
                )
        writer.close()

    async def serve(self):
        listener = await asyncio.start_server(self.converse, "127.0.0.1", 0, backlog=4096)
        print(listener.sockets[0].getsockname()[1], flush=True)
        await listener.serve_forever()


if __name__ == "__main__":
    asyncio.run(_Server(*map(float, sys.argv[1:])).serve())
