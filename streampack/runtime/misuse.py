"""Stop the wrappers that would silently drop or regroup batches.

None of them tells a dataset that it has been wrapped, so the only evidence is who calls it.
"""

from types import FrameType

from streampack.errors import ConfigError

_TRAINERS = "With transformers, use `streampack.integrations.transformers.Trainer`."


def refuse_wrong_wrappers(dataset: object, caller: FrameType | None) -> None:
    wrapper = caller.f_locals.get("self") if caller else None
    if type(wrapper).__name__ == "_IterableDatasetFetcher" and getattr(wrapper, "auto_collation", False):
        raise ConfigError(
            "a PackedDataset gives whole batches, and this DataLoader would batch them again. Use "
            f"`dataset.loader()`, or `DataLoader(dataset, batch_size=None)`. {_TRAINERS}"
        )
    while caller:
        if caller.f_globals.get("__name__") == "accelerate.data_loader":
            wrapper = caller.f_locals.get("self")
            is_splitting = type(wrapper).__name__ in ("IterableDatasetShard", "DataLoaderDispatcher")
            if is_splitting and getattr(wrapper, "dataset", None) is dataset:
                raise ConfigError(
                    "a PackedDataset is already split among ranks, and accelerate would split it again and drop "
                    f"batches. Use `dataset.loader()`, which `prepare` leaves alone. {_TRAINERS}"
                )
        caller = caller.f_back
