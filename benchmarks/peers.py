"""A Ray that reaches nothing outside this machine."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

# Ray probes the network as it starts, so it gets a namespace that has only loopback.
LOOPBACK_ONLY = ["unshare", "-rn", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]


@contextmanager
def private_ray() -> Iterator[Any]:
    """For a process that was started under `LOOPBACK_ONLY`."""
    with tempfile.TemporaryDirectory() as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        os.environ.update(
            HOME=home,
            RAY_USAGE_STATS_ENABLED="0",
            RAY_USAGE_STATS_REPORT_URL="disabled",
            RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
        )
        import ray

        ray.init(include_dashboard=False, _node_ip_address="127.0.0.1", _temp_dir=home)
        try:
            yield ray
        finally:
            ray.shutdown()
