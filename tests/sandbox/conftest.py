"""The conformance suite: what uses `box` or `kind` runs against every way of making a sandbox."""

import os

import pytest

from tangram_prefect import Pool, Sandbox
from tangram_prefect.sandbox.images import BASE_IMAGE

from ..support.needs import need_backend, need_overlay
from ..support.private_docker import busybox_archive

KINDS = ["process", "bubblewrap", "docker", "bubblewrap-image", "docker-busybox"]


@pytest.fixture
def pool():
    with Pool() as pool:
        yield pool


@pytest.fixture(scope="session")
def busybox_image():
    import docker

    need_backend("docker")
    api = docker.from_env().api
    # Named for a closed loopback port, so that no engine would ask a real registry for it.
    name = f"127.0.0.1:1/busybox-{os.getpid()}"
    api.import_image_from_data(busybox_archive(), repository=name)
    yield name
    api.remove_image(name)


@pytest.fixture(params=KINDS)
def kind(request):
    """Arguments for `Sandbox`."""
    backend, _, variant = request.param.partition("-")
    need_backend(backend)
    if variant == "busybox":
        return {"backend": backend, "image": request.getfixturevalue("busybox_image")}
    if variant == "image":
        need_backend("docker"), need_overlay()
        return {"backend": backend, "image": BASE_IMAGE}
    return {"backend": backend}


@pytest.fixture
def box(pool, kind):
    with Sandbox(**kind, memory="128MiB", max_output="64KiB", max_transfer="8MiB") as box:
        yield box


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """CI tries the two further kinds of image only where they differ most from the others."""
    in_ci = {"docker-busybox": ("commands",), "bubblewrap-image": ("commands", "state")}
    for item in items:
        kind = getattr(item, "callspec", None) and item.callspec.params.get("kind")
        if kind in in_ci and item.path.stem.removeprefix("test_") not in in_ci[kind]:
            item.add_marker(pytest.mark.slow)
