import os

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile("quick", deadline=None, derandomize=True, database=None, suppress_health_check=HealthCheck)
settings.load_profile("quick")
pytest.register_assert_rewrite("helpers")


@pytest.fixture(scope="session", autouse=True)
def sealed_environment(tmp_path_factory):
    """Tests keep their counts to themselves, and no cloud client looks for real credentials."""
    from huggingface_hub import constants

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HOME", constants.HF_HOME)
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        patch.setenv("AWS_ACCESS_KEY_ID", "dummy")
        patch.setenv("AWS_SECRET_ACCESS_KEY", "dummy")
        patch.setenv("OMP_NUM_THREADS", "1")
        patch.setenv("GLOO_SOCKET_IFNAME", "lo" if os.path.exists("/sys/class/net/lo") else "lo0")
        for name in ("RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"):
            patch.delenv(name, raising=False)
        yield


@pytest.fixture(scope="session")
def texts():
    from helpers import make_texts

    return make_texts(400, longest=40)


@pytest.fixture(scope="session")
def shards(tmp_path_factory, texts):
    """About a hundred tiny blocks: enough for eight lanes."""
    from helpers import make_shards

    return make_shards(tmp_path_factory.mktemp("shards"), texts, "--shard-size", "1KB", "--no-shuffle")


@pytest.fixture(scope="session")
def large_texts():
    from helpers import make_texts

    return make_texts(6000, longest=1200)


@pytest.fixture(scope="session")
def large_shards(tmp_path_factory, large_texts):
    """Blocks of the real size."""
    from helpers import make_shards

    return make_shards(tmp_path_factory.mktemp("large"), large_texts, "--shard-size", "6MB")


@pytest.fixture
def saved(tmp_path):
    def save(name, data):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(data)
        return tmp_path / name

    return save
