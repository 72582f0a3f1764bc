import os
from pathlib import Path

import helpers
import jax
import pytest

jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 2)
jax.config.update("jax_numpy_rank_promotion", "raise")


@pytest.fixture(scope="session", autouse=True)
def use_private_cache(tmp_path_factory):
    from tsr_jax import runtime

    cache_directory = tmp_path_factory.mktemp("cache")
    if "PYTEST_XDIST_WORKER" in os.environ:  # The workers share their compiled programs.
        shared_directory = tmp_path_factory.getbasetemp().parent / "compiled"
        shared_directory.mkdir(exist_ok=True)
        (cache_directory / "compiled").symlink_to(shared_directory)
    os.environ["TSR_JAX_CACHE"] = str(cache_directory)
    os.environ["JAX_PLATFORMS"] = "cpu"
    runtime.configure_process()


@pytest.fixture(autouse=True)
def kill_started_processes():
    yield
    while helpers.STARTED_PROCESSES:
        helpers.STARTED_PROCESSES.pop().kill()


@pytest.fixture(scope="session")
def samples():
    """Drawn signs: three tracks of two frames for each of the 43 classes, and two test images."""
    return helpers.draw_samples()


@pytest.fixture(scope="session")
def gtsrb(samples, tmp_path_factory):
    return helpers.write_official(samples, tmp_path_factory.mktemp("data") / "official")


@pytest.fixture(scope="session")
def run(gtsrb, tmp_path_factory):
    """A finished LeNet run. Tests that change it must copy it."""
    directory = tmp_path_factory.mktemp("runs") / "lenet"
    helpers.run_command("main.py", *helpers.get_train_flags(gtsrb, directory))
    return directory


@pytest.fixture(scope="session")
def real_data():
    if "TSR_JAX_TEST_DATA" not in os.environ:
        pytest.skip(
            "TSR_JAX_TEST_DATA does not name a directory with gtsrb-sample.zip, web and web8"
        )
    return Path(os.environ["TSR_JAX_TEST_DATA"])
