import pytest
import yaml

from tangram_prefect import Pool

from ..support.any_pool import SETTINGS
from ..support.needs import need_two_cores
from ..support.served import served_pool


@pytest.fixture(scope="package")
def pool_file(tmp_path_factory):
    need_two_cores()
    (file := tmp_path_factory.mktemp("served") / "pool.yaml").write_text(
        yaml.dump({"cpus": 2, **SETTINGS})
    )
    return file


@pytest.fixture(scope="module")
def served(pool_file):
    with served_pool("--pool", pool_file) as served:
        yield served


@pytest.fixture
def pool(served):
    with Pool(address=served.address) as pool:
        yield pool
