"""`tangram serve`."""

import logging
import os
import signal
import time
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from ..errors import ConfigError
from ..scheduling.resources import format_bytes
from .output import JsonFlag, Report, say

if TYPE_CHECKING:
    from ..pool.served.address import Address
    from ..pool.served.server import Server

SAVE_PROFILES_SECONDS = 300


def serve(
    *,
    pool: str | None = None,
    listen: list[str] | None = None,
    cpus: int | None = None,
    cpuset: str | None = None,
    memory: str | None = None,
    scheduler: str | None = None,
    objective: str | None = None,
    ray: str | None = None,
    token_file: Path | None = None,
    tls_cert: Path | None = None,
    tls_key: Path | None = None,
    lease: float = 10,
    json: JsonFlag = False,
) -> Report:
    """Run one pool for many processes, which reach it by TANGRAM_POOL=ADDRESS. Ctrl-C stops it.

    Parameters
    ----------
    pool
        A pool file, or tangram-pool/BLOCK. By default TANGRAM_POOL, else this machine.
    listen
        unix://PATH, tcp://HOST:PORT or tls://HOST:PORT; it can be repeated. By default
        TANGRAM_POOL if that is an address, else a socket in TANGRAM_HOME.
    cpus
        Override the pool's cores.
    cpuset
        Which cores, such as 2-7.
    memory
        Override the pool's memory.
    scheduler
        adaptive, paper, fixed-N, share-N or reserve-N.
    objective
        What adaptive shortens: act or step.
    ray
        auto or HOST:PORT, to span a Ray cluster.
    token_file
        Holds the token that TCP needs. By default, it is TANGRAM_TOKEN.
    tls_cert
        The certificate chain for tls://, in PEM.
    tls_key
        Its key, if that is in another file.
    lease
        Seconds of silence after which a client loses all that it holds.
    """
    from ..pool.config import PoolConfig
    from ..pool.lookup import resolve_pool
    from ..pool.served.address import TOKEN_VARIABLE
    from ..pool.served.listening import Credentials
    from ..pool.served.server import serving
    from ..textfiles import read_text

    if not 1 <= lease <= 86400:
        raise ConfigError(f"--lease must be from 1 to 86400 seconds, not {lease:g}")
    config = resolve_pool(pool)._config
    addresses = [_address(each) for each in listen or [config.address or _usual_address()]]
    own_token = config.token.get_secret_value() if config.token else os.environ.get(TOKEN_VARIABLE)
    token = read_text(token_file, 4096) if token_file else own_token
    credentials = Credentials(token and token.strip(), tls_cert, tls_key)
    if (tls_cert or tls_key) and all(address.scheme != "tls" for address in addresses):
        raise ConfigError(
            "a certificate and its key are for a tls:// address, and --listen names none"
        )
    config = (PoolConfig() if config.address else config).overridden(
        cpus=cpus, cpuset=cpuset, memory=memory, scheduler=scheduler, objective=objective, ray=ray
    )
    logging.basicConfig(format="%(asctime)s %(message)s")
    logging.getLogger("tangram_prefect").setLevel(logging.INFO)
    with ExitStack() as exits:
        server = exits.enter_context(serving(config, addresses, credentials, lease))
        return _announcement(server, partial(_run_until_stopped, server, exits.pop_all()))


def _usual_address() -> str:
    named = os.environ.get("TANGRAM_POOL", "")
    return named if "://" in named else "unix://"


def _address(text: str) -> "Address":
    from ..pool.served.address import parse_address

    try:
        return parse_address(text)
    except ValueError as error:
        raise ConfigError(f"--listen: {error}") from None


def _announcement(server: "Server", afterwards: partial[None]) -> Report:
    now = server.pool.thread.block_on(server.pool.describe())
    facts = {key: now[key] for key in ("pid", "cpus", "memory_bytes", "nodes")}
    lines = [f"Serving {now['cpus']} cpus and {format_bytes(now['memory_bytes'])}. To use them:"]
    lines += [f"  export TANGRAM_POOL={address}" for address in server.addresses]
    return Report({"addresses": server.addresses, **facts}, [*lines], afterwards=afterwards)


def _run_until_stopped(server: "Server", exits: ExitStack) -> None:
    with exits:
        with suppress(KeyboardInterrupt):
            # Losing its terminal should not leave sandboxes behind.
            if signal.getsignal(signal.SIGHUP) == signal.SIG_DFL:
                signal.signal(signal.SIGHUP, signal.default_int_handler)
            while True:
                time.sleep(SAVE_PROFILES_SECONDS)
                server.pool.save_profiles()
        with suppress(OSError):
            say("Stopping.")
