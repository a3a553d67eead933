"""A real `tangram serve`, and clients of it in processes of their own."""

import json
import os
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from dataclasses import dataclass
from textwrap import dedent

from .observe import TANGRAM, tangram


@dataclass
class Served:
    process: subprocess.Popen
    addresses: list[str]

    @property
    def address(self):
        return self.addresses[0]

    def status(self):
        (pool,) = json.loads(tangram("status", "--pool", self.address, "--json").stdout)["pools"]
        return pool

    @contextmanager
    def client(self, program, **env):
        """Its standard output is a pipe. It is killed if it outlasts the block."""
        command = [sys.executable, "-u", "-c", dedent(program)]
        env = {**os.environ, "TANGRAM_POOL": self.address, **env}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with subprocess.Popen(command, env=env, text=True, **pipes) as process:
            try:
                yield process
            finally:
                process.kill()


@contextmanager
def served_pool(*options, **env):
    with tempfile.TemporaryDirectory() as folder:
        listen = () if "--listen" in options else ("--listen", f"unix://{folder}/pool.sock")
        command = [TANGRAM, "serve", "--json", *listen, *map(str, options)]
        with subprocess.Popen(command, env=os.environ | env, stdout=subprocess.PIPE) as process:
            try:
                started = json.loads(process.stdout.readline())
                assert "error" not in started, started
                yield Served(process, started["addresses"])
            finally:
                process.terminate()
                try:
                    process.wait(60)
                finally:
                    process.kill()
