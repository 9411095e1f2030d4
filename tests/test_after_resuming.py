"""A loaded position serves until its pass has ended. After that, each iteration is a whole pass."""

from functools import partial
from itertools import islice

import pytest
from helpers import checksum, dataset, make_texts
from torch.utils.data import DataLoader

make = partial(dataset, make_texts(60, longest=6), lanes=(2, 2), seq_len=32)
plain = partial(DataLoader, batch_size=None)
forking = partial(plain, num_workers=2, multiprocessing_context="fork")
LOADERS = {
    "dataset": lambda data: data,
    "loader": lambda data: data.loader(),
    "loader's workers": lambda data: data.loader(2, persistent_workers=True),
    "DataLoader": plain,
    "DataLoader's workers": forking,
    "DataLoader's persistent workers": partial(forking, persistent_workers=True),
}


def resumed(num_left, **settings):
    """Give all batches of epoch 1, and a dataset that has loaded the state before the last few."""
    first, second = make(**settings), make(**settings)
    first.set_epoch(1)
    batches = list(first)
    second.load_state_dict(first.state_dict(batches[-num_left - 1]))
    return checksum(batches), second


@pytest.mark.parametrize(("num_left", "settings"), [(0, {}), (1, {}), (5, {"steps": 9})])
@pytest.mark.parametrize("name", LOADERS)
def test_the_pass_after_a_resumed_one_is_whole(name, num_left, settings):
    whole, data = resumed(num_left, **settings)
    loader = LOADERS[name](data)
    for expected in (whole[len(whole) - num_left :], whole, whole):
        assert len(loader) == len(expected)
        assert checksum(loader) == expected


def test_a_pass_that_was_left_early_starts_at_the_loaded_state_again():
    whole, data = resumed(4)
    assert checksum(islice(data, 3)) == whole[-4:-1]
    assert [len(data) for _ in data] == [4] * 4


def test_the_last_batch_ends_the_pass_and_the_state_stays_at_its_end():
    whole, data = resumed(4)
    assert checksum(islice(data, 4)) == whole[-4:]
    assert len(data) == data.state_dict()["step"] == len(whole) and data.stats()["rows"] <= 8
    data.seek(len(whole) - 2)
    batches = iter(data)
    assert checksum([next(batches), next(batches)]) == whole[-2:]
    assert checksum(data) == whole
