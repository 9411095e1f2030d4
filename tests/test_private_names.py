"""Names of other libraries that streampack has no public way around. If one moves, this says which."""

import inspect
import threading

import gcsfs
import lightning
import pytest
import s3fs
import transformers
from accelerate import data_loader
from torch.utils.data import DataLoader
from torch.utils.data._utils import fetch
from torch.utils.data.dataloader import _MultiProcessingDataLoaderIter


@pytest.mark.parametrize(
    ("owner", "name", "parameters"),
    [
        (threading, "_register_atexit", ["func"]),
        (_MultiProcessingDataLoaderIter, "_shutdown_workers", []),
        (fetch, "_IterableDatasetFetcher", ["auto_collation"]),
        (data_loader, "IterableDatasetShard", ["dataset"]),
        (data_loader, "DataLoaderDispatcher", ["dataset"]),
        (s3fs.S3FileSystem, "_call_s3", ["method"]),
        (gcsfs.GCSFileSystem, "_set_session", []),
        (transformers.Trainer, "_get_dataloader", ["dataset"]),
        (transformers.Trainer, "_get_num_items_in_batch", ["batch_samples", "device"]),
        (transformers.Trainer, "_get_output_dir", ["trial"]),
        (transformers.Trainer, "_init_training_state", []),
        (transformers.Trainer, "_load_rng_state", ["checkpoint"]),
        (transformers.Trainer, "_save_checkpoint", ["model", "trial"]),
        (
            transformers.Trainer,
            "_run_epoch",
            ["epoch", "steps_in_epoch", "num_update_steps_per_epoch", "steps_trained_in_current_epoch"],
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_private_function_is_where_it_was(owner, name, parameters):
    assert set(parameters) <= inspect.signature(getattr(owner, name)).parameters.keys()


def test_private_attributes_are_where_they_were():
    assert DataLoader([0])._iterator is None
    assert lightning.Trainer(accelerator="cpu", barebones=True).fit_loop._combined_loader is None
