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
SPLIT_WORD = "|".join(sorted(_SPLIT_OF_WORD, key=len, reverse=True))
_WHOLE_WORD = re.compile(rf"({SPLIT_WORD})(?:(?:data|set)+s?)?")
_INSIDE_WORD = (re.compile(rf"()({SPLIT_WORD})(.+)"), re.compile(rf"(.+?)({SPLIT_WORD})(.*)"))
_NOTE_STEM = r"README([-_.]\w+)?|LICEN[SC]E|NOTICE|CHANGELOG|CITATION|COPYING|(MD5|SHA\d+)SUMS?|CHECKSUMS?"
# A note is prose, or is named in capitals. Any other file of that name, such as license.py, is what its extension says.
_NOTE = re.compile(
    rf"({_NOTE_STEM})(\.\w+)?|(?i:({_NOTE_STEM})\.(txt|text|md|markdown|rst|html|pdf|cff|bib)"
    rf"|(?=[^.]*$)({_NOTE_STEM})|.*\.(md5|sha\d*|crc|lock)|_[\w-]+|thumbs\.db|desktop\.ini)"
)
_DESCRIPTION = re.compile(
    r"(_?(manifest|dataset_infos?|dataset_dict|state|stats|meta|metadata)|_?index|.*\.index)\.json", re.I
)
_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"


def words_of(name: str) -> list[str]:
    return [word for word in _BETWEEN_WORDS.split(name.lower().removeprefix("split=")) if word]


def splits_named_in(name: str) -> set[str]:
    """Find the splits that a name mentions: `c4-valid.00000.json` names validation, and `protest.txt` none."""
    return {_SPLIT_OF_WORD[found[1]] for found in map(_WHOLE_WORD.fullmatch, words_of(name)) if found}


def splits_run_together(path: str) -> set[tuple[str, str]]:
    """Find the splits whose words are inside longer ones, each with the rest of that: `mytest` gives test, `my*`."""
    words = words_of(path.replace("/", " "))
    matches = [found for word in words for pattern in _INSIDE_WORD if (found := pattern.fullmatch(word))]
    return {(_SPLIT_OF_WORD[found[2]], f"{found[1]}*{found[3]}") for found in matches}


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
