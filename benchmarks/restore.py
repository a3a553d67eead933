"""A restore, against loading the model again and a plain copy of its bytes; and a wider grant.

It uses a GPU if there is one, and needs only torch, transformers, pynvml and pydantic.
"""

import asyncio
import sys
import time
from collections.abc import Callable
from statistics import median

import torch
from transformers import AutoModelForSequenceClassification

from tangram_prefect.managers.gpu.config import ServiceConfig
from tangram_prefect.managers.gpu.manager import GpuManager

MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
ROUNDS = 15
TEXTS = ["A long and winding review of a film that nobody had asked for. " * 4] * 64


def _seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    kept = work()
    if DEVICE == "cuda":
        torch.cuda.synchronize()
    seconds = time.perf_counter() - start
    del kept
    return seconds


def _load(model: str) -> object:
    """From a warm page cache. The weights are copied, as loading alone only maps their file."""
    loaded = AutoModelForSequenceClassification.from_pretrained(model, local_files_only=True)
    return [weights.to(DEVICE, copy=True) for weights in loaded.state_dict().values()]


async def main(model: str) -> None:
    torch.set_num_threads(1)
    manager, devices = GpuManager(), range(min(2, torch.cuda.device_count() or 2))
    config = {"m": ServiceConfig(model=model, task="classify")}
    try:
        await manager.open(devices, DEVICE, None if DEVICE == "cuda" else 2**36, config)
        host = torch.ones(
            manager.services["m"].size, dtype=torch.uint8, pin_memory=DEVICE == "cuda"
        )
        mapped, rounds = host.to(DEVICE, copy=True), []
        for _ in range(ROUNDS):
            await manager.prepare(None, [0])
            start = time.perf_counter()
            await manager.prepare("m", [0])
            ours = time.perf_counter() - start
            fresh = _seconds(lambda: host.to(DEVICE, copy=True))
            rounds.append(
                (ours, _seconds(lambda: _load(model)), fresh, _seconds(lambda: mapped.copy_(host)))
            )
        ours, *peers = map(median, zip(*rounds, strict=True))
        print(f"restoring {host.nbytes / 1e6:.0f} MB to a {DEVICE} device: {ours * 1e3:.1f} ms")
        titles = "loading it again", "a plain copy to new memory", "a copy over memory in use"
        for title, seconds in zip(titles, peers, strict=True):
            print(f"  {title}: {seconds * 1e3:.1f} ms, {seconds / ours:.2f}x the restore")
        for width in range(1, len(devices) + 1):
            await manager.run("m", range(width), TEXTS)
            start = time.perf_counter()
            await manager.run("m", range(width), TEXTS)
            print(f"{len(TEXTS)} texts on {width}: {time.perf_counter() - start:.2f} s")
    finally:
        await manager.close()


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1] if sys.argv[1:] else MODEL))
