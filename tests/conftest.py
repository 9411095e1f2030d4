import gc
import gzip
import multiprocessing
import os
import random

import pytest
from hypothesis import HealthCheck, settings

# Before any cloud client is imported: none may look for a metadata server, or report on itself.
os.environ.update(NO_GCE_CHECK="true", GCSFS_NO_TELEMETRY="true", GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT="false")
os.environ.update(AWS_EC2_METADATA_DISABLED="true", HF_HUB_DISABLE_TELEMETRY="1")
# Before torch is imported: its threads spin while they wait, which on busy cores makes a tiny model ten times slower.
os.environ.update(OMP_NUM_THREADS="1", MKL_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")

gc.set_threshold(100_000)  # by default it walks the young objects fifty times as often

settings.register_profile("quick", deadline=None, derandomize=True, database=None, suppress_health_check=HealthCheck)
settings.load_profile("quick")
pytest.register_assert_rewrite("helpers")
multiprocessing.set_forkserver_preload(["preloaded"])


def pytest_addoption(parser):
    parser.addoption("--note-sweeps", action="store_true", help="add each sweep that passes to tests/swept.txt")


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: item.path.name == "test_api.py")  # last, when `make lint` has filled mypy's cache


def pytest_collection_finish():
    gc.freeze()  # trainers collect garbage often, and would visit all that the test modules have imported


@pytest.fixture(scope="session", autouse=True)
def sealed_environment(tmp_path_factory):
    """Tests keep their counts to themselves, and no cloud client looks for real credentials."""
    from huggingface_hub import constants

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HOME", constants.HF_HOME)
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("AWS_ACCESS_KEY_ID", "dummy")
        patch.setenv("AWS_SECRET_ACCESS_KEY", "dummy")
        patch.setenv("GLOO_SOCKET_IFNAME", "lo" if os.path.exists("/sys/class/net/lo") else "lo0")
        for name in ("RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"):
            patch.delenv(name, raising=False)
        yield


@pytest.fixture(scope="module", autouse=True)
def kept_tokenizers(request):
    """The tests of loading and of the engines load anew, and all others share."""
    import kept_tokenizers

    with pytest.MonkeyPatch.context() as patch:
        if not request.path.name.startswith(("test_tokenizer", "test_hub")):
            patch.setattr("streampack.lanes.recipe.load_tokenizer", kept_tokenizers.load)
            patch.setattr("streampack.tokenize.pretrained._Encoder.__init__", kept_tokenizers.build_encoder)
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


@pytest.fixture(scope="session")
def files(tmp_path_factory):
    """Text that does not compress well, so that each file takes many requests."""
    import pyarrow as pa
    import pyarrow.parquet as pq
    from helpers import make_shards

    folder, draw = tmp_path_factory.mktemp("served"), random.Random(0)
    texts = [draw.randbytes(draw.randrange(1, 2000)).hex() for _ in range(2000)]
    make_shards(folder, texts, "--shard-size", "1MB")
    (folder / "raw.jsonl.gz").write_bytes(gzip.compress((folder / "raw.jsonl").read_bytes(), 1))
    pq.write_table(pa.table({"text": texts}), folder / "raw.parquet", row_group_size=300)
    return folder
