"""The real pynvml module, with its calls into the driver replaced: this machine may have none."""

import os
import subprocess
import sys

import pynvml
import pytest

from tangram_prefect import ConfigError, Pool, action
from tangram_prefect.managers.gpu.discovery import find_gpus

from ..support.needs import ROOT

NVLINKS = [{0, 2}, {1, 3}, {4, 6}, {5, 7}]


@pytest.fixture
def eight_gpus(monkeypatch):
    """Even and odd devices are on different sockets."""
    driver = {
        "nvmlInit": lambda: None,
        "nvmlShutdown": lambda: None,
        "nvmlDeviceGetCount": lambda: 8,
        "nvmlDeviceGetHandleByIndex": lambda index: index,
        "nvmlDeviceGetUUID": lambda index: f"GPU-{index}abc",
        "nvmlDeviceGetP2PStatus": lambda a, b, _: (
            pynvml.NVML_P2P_STATUS_OK if {a, b} in NVLINKS else pynvml.NVML_P2P_STATUS_NOT_SUPPORTED
        ),
        "nvmlDeviceGetTopologyCommonAncestor": lambda a, b: (
            pynvml.NVML_TOPOLOGY_SYSTEM if (a - b) % 2 else pynvml.NVML_TOPOLOGY_NODE
        ),
    }
    for name, function in driver.items():
        monkeypatch.setattr(pynvml, name, function)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


def test_chunks_follow_the_links(eight_gpus):
    assert [gpu.number for gpu in find_gpus()] == [0, 2, 4, 6, 1, 3, 5, 7]
    assert [gpu.number for gpu in find_gpus([0, 1, 3])] == [1, 3, 0]


def test_only_visible_devices_are_found_and_numbered_as_cuda_does(eight_gpus, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5, GPU-2a,-1,3")
    assert [(gpu.number, gpu.uuid) for gpu in find_gpus()] == [(0, "GPU-5abc"), (1, "GPU-2abc")]
    with pytest.raises(ConfigError, match="there is no GPU 2"):
        Pool(gpus=3)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with pytest.raises(ConfigError, match="hides every GPU"):
        Pool(gpus="all")


@pytest.mark.parametrize("gpus", [[1], [6]])
def test_a_worker_sees_only_the_visible_device_that_it_was_granted(monkeypatch, gpus):
    @action(cpu=1, gpus=1, track=False)
    def visible():
        return os.environ["CUDA_VISIBLE_DEVICES"]

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,6")
    with Pool(gpus=gpus):
        assert visible() == "6"


def test_the_manager_imports_nothing_but_pydantic():
    program = (
        "import sys, tangram_prefect.managers.gpu.manager; "
        "print({name.partition('.')[0] for name in sys.modules} & set(sys.argv[1:]))"
    )
    others = "cloudpickle docker duckdb httpx networkx prefect rich torch yaml"
    command = [sys.executable, "-c", program, *others.split()]
    assert subprocess.check_output(command, cwd=ROOT, text=True) == "set()\n"
