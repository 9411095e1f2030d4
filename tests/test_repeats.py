"""`max_repeats` takes the loss off repeated stretches, and off nothing else."""

import random

import pytest
from helpers import dataset

from streampack import ConfigError


def stuttering_texts(times):
    dice = random.Random(times)

    def stretch():
        period = dice.randint(1, 15)
        unit = "".join(dice.choices("abc", k=period))
        return (unit * 2 * times)[: period * times + dice.choice([-1, 0, 1, period])]

    return ["".join(stretch() for _ in range(dice.randint(1, 2))) for _ in range(60)] + [""] * 3 + ["a"] * 40


def repeated_places(ids, segments, times):
    found = set()
    for start in range(len(ids)):
        for period in range(1, 14):
            stop = start + period * times
            if ids[start:stop] == ids[start : start + period] * times and segments[start] == segments[stop - 1]:
                found.update(range(start, stop))
    return found


def pair(texts, times, packing, **options):
    return [
        dataset(texts, seq_len=128, batch_size=4, packing=packing, objective={"kind": "causal", **options, **own})
        for own in ({}, {"max_repeats": times})
    ]


@pytest.mark.parametrize("times", [2, 3, 8])
@pytest.mark.parametrize(
    ("packing", "options"),
    [("concat", {}), ("concat", {"isolate": False}), ("best_fit", {"flatten": True}), ("none", {"ignore_index": -1})],
)
def test_labels_and_counts_are_those_of_a_plain_search(times, packing, options):
    plain, limited = pair(stuttering_texts(times), times, packing, **options)
    ignored, lost = options.get("ignore_index", -100), 0
    for before, after in zip(plain, limited, strict=True):
        assert after["input_ids"].equal(before["input_ids"])
        expected = before["labels"].tolist()
        for labels, ids, segments in zip(expected, before["input_ids"], before.segment_ids, strict=True):
            for place in repeated_places(ids.tolist(), [*segments.tolist(), *[None] * 13 * times], times):
                labels[place] = ignored
        assert after["labels"].tolist() == expected
        assert after.num_targets == sum(label != ignored for labels in expected for label in labels)
        lost += before.num_targets - after.num_targets
        assert limited.stats()["repeated_tokens"] == lost
    assert 0 < lost < plain.stats()["tokens"] and plain.stats()["repeated_tokens"] == 0


@pytest.mark.parametrize(
    ("packing", "flatten"), [("greedy", False), ("greedy", True), ({"kind": "none", "pad_to": 2}, False)]
)
def test_shifted_batches_and_their_shares_lose_the_same_targets(packing, flatten):
    texts = [text[:100] for text in stuttering_texts(4)]
    found = []
    for shift in (False, True):
        objective = {"kind": "causal", "max_repeats": 4, "shift": shift, "flatten": flatten}
        batches = list(dataset(texts, seq_len=128, packing=packing, objective=objective, shuffle=False))
        labels = [batch["targets" if shift else "labels"] for batch in batches]
        found.append([label for own in labels for label in own[own != -100].tolist()])
    assert found[0] == found[1]
    assert sum(batch.shard(index, 2).num_targets for batch in batches for index in (0, 1)) == len(found[0])


def test_a_stretch_that_ends_on_the_last_target_of_a_shifted_row():
    objective = {"kind": "causal", "max_repeats": 3, "shift": True}
    batch = next(iter(dataset(["abcdefzzzghi"], seq_len=8, batch_size=1, bos=False, objective=objective)))
    assert batch["targets"].tolist() == [[*b"bcdef", -100, -100, -100]]


def test_a_batch_that_loses_every_target_has_a_loss_of_zero():
    batch = next(iter(dataset(["a" * 500], bos=False, objective={"kind": "causal", "max_repeats": 32})))
    assert (batch.num_targets, batch["num_items_in_batch"]) == (0, 1)


def test_a_chat_counts_only_the_targets_that_it_had():
    record = {"prompt": "x" * 20, "completion": "no" + "ha" * 5 + "!"}
    data = dataset([record], batch_size=1, objective={"kind": "chat", "template": False, "max_repeats": 5})
    (batch,) = data
    assert batch["labels"][batch["labels"] != -100].tolist()[:-1] == [*b"no!"]
    assert [source["repeated_tokens"] for source in data.stats()["sources"].values()] == [10]


def test_once_is_no_repeat():
    with pytest.raises(ConfigError, match="max_repeats"):
        dataset(["a"], objective={"kind": "causal", "max_repeats": 1})


@pytest.mark.parametrize("times", [4, 9, 32])
@pytest.mark.parametrize("period", [1, 2, 13])
def test_a_lone_stretch_is_found_wherever_it_starts_and_one_token_less_is_not(times, period):
    """Each batch is one text, whose other characters come round too rarely to be a stretch."""
    filler, stretch = "nopqrstuvwxyz0123456789", "abcdefghijklm"[:period] * times
    texts = [filler[:before] + own for before in range(16) for own in (stretch, stretch[:-1])]
    objective = {"kind": "causal", "max_repeats": times}
    batches = dataset(texts, seq_len=512, batch_size=1, packing="none", shuffle=False, objective=objective)
    scored = [bytes(batch["labels"][batch["labels"] >= 0][:-1].tolist()).decode() for batch in batches]
    assert sorted(scored) == sorted(text.removesuffix(stretch) for text in texts)
