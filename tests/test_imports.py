import subprocess
import sys

import tangram_prefect


def test_only_the_names_that_need_prefect_load_it():
    program = (
        "import sys; from tangram_prefect import Elastic, Pool, Sandbox, run_step, trajectory; "
        "print(sorted({'prefect', 'torch', 'ray', 'duckdb', 'docker'} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "[]\n"


def test_every_public_name_resolves():
    for name in tangram_prefect.__all__:
        assert getattr(tangram_prefect, name).__name__ == name
