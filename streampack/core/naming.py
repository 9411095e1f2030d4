"""Read what a file's name says about it, in a folder and in a tar alike."""

import re
from urllib.parse import unquote

TRAIN, VALIDATION, TEST, ALL = "train", "validation", "test", "all"

# The words by which `datasets` knows a split.
_SPLIT_WORDS = {
    TRAIN: ("train", "training"),
    VALIDATION: ("validation", "valid", "val", "dev"),
    TEST: ("test", "testing", "eval", "evaluation"),
}
_SPLIT_OF_WORD = {word: split for split, words in _SPLIT_WORDS.items() for word in words}
_BETWEEN_WORDS = re.compile(r"[-._ 0-9]+")
_NOTE = re.compile(
    r"(readme([-_.]\w+)?|license|licence|notice|changelog|citation|copying|(md5|sha\d+)sums?|checksums?)(\.\w+)?"
    r"|.*\.(md5|sha\d*|crc|lock)|_[\w-]+|thumbs\.db|desktop\.ini",
    re.IGNORECASE,
)
_DESCRIPTION = re.compile(
    r"(_?(manifest|dataset_infos?|dataset_dict|state|stats|meta|metadata)|_?index|.*\.index)\.json", re.I
)
_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"


def words_of(name: str) -> list[str]:
    return [word for word in _BETWEEN_WORDS.split(name.lower().removeprefix("split=")) if word]


def splits_named_in(name: str) -> set[str]:
    """Find the splits that a name mentions: `c4-valid.00000.json` names validation, and `protest.txt` none."""
    return {_SPLIT_OF_WORD[word] for word in words_of(name) if word in _SPLIT_OF_WORD}


def usual_split(name: str) -> str:
    """Return a split's usual name, such as "validation" for "dev". A name like "train_sft" stays as it is."""
    return _SPLIT_OF_WORD.get(name.lower(), name)


def is_for_evaluation(split: str) -> bool:
    return not splits_named_in(split).isdisjoint((VALIDATION, TEST))


def is_hidden(path: str) -> bool:
    """Tell whether a path is a dot file, or lies in a folder where Spark, macOS or Python keep their own things."""
    *folders, name = path.split("/")
    if any(folder == "_temporary" or folder.startswith("__") for folder in folders):
        return True
    return any(part.startswith(".") and part not in (".", "..") for part in (*folders, name))


def is_note(name: str) -> bool:
    """Tell whether a file that holds no records is named like a README, a licence, a checksum or a marker."""
    return _NOTE.fullmatch(name) is not None


def is_description(name: str) -> bool:
    """Tell whether a name is one of those under which tools describe a data set in JSON."""
    return _DESCRIPTION.fullmatch(name) is not None


def partition_fields(path: str) -> dict[str, str | None]:
    """Read the fields in a path's folders, such as `lang` and `year` in `lang=en/year=2020/0.parquet`."""
    fields: dict[str, str | None] = {}
    for folder in path.split("/")[:-1]:
        field, equals, value = folder.partition("=")
        if field and equals:
            fields[unquote(field)] = None if value == _NULL_PARTITION else unquote(value)
    return fields
