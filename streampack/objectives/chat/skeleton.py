"""What a template wrote for a hollow conversation. Filling that in is ten times as quick as rendering."""

import re
from collections.abc import Iterable
from operator import itemgetter, methodcaller
from typing import Any

from streampack.objectives.chat import runs
from streampack.objectives.chat.document import Written, header_bytes, to_document
from streampack.objectives.chat.hollow import BLANK, TRACE, blank, filler, with_text_blanks
from streampack.objectives.chat.runs import Run
from streampack.objectives.chat.watch import Findings

_ENCODED_BLANK = re.compile(BLANK.pattern.encode())


class Seeker:
    """Tells whether UTF-8 holds any of some texts. Most of it lacks even their first bytes, which is seen sooner."""

    def __init__(self, texts: Iterable[str]) -> None:
        encoded = [text.encode() for text in texts if text]
        self._initials = {text[0] for text in encoded}
        self._pattern = re.compile(b"|".join(map(re.escape, encoded)))

    def finds(self, data: bytes) -> bool:
        for initial in self._initials:
            if initial in data:
                return self._pattern.search(data) is not None
        return False


def _as_format(text: str) -> str:
    return BLANK.sub(r"{\1}", text.replace("{", "{{").replace("}", "}}"))


class Skeleton:
    """Its user must know that the template writes `values` just where the blanks are."""

    def __init__(self, hollow: list[Run]) -> None:
        self._runs = hollow
        self._fields: list[tuple[int, str, str | None]] = []  # a run's number, its text, and a head that has blanks
        for number, (item, start) in enumerate(hollow):
            if isinstance(item, str) and BLANK.search(item):
                head = item[: start or 0]
                self._fields.append((number, _as_format(item), _as_format(head) if BLANK.search(head) else None))
        self._has_fixed_marks = all(head is None for _, _, head in self._fields)

        self._hollow = to_document(hollow)
        self._fixed_size = self._hollow.size
        self._texts: list[tuple[int, bytes, itemgetter[Any]]] = []  # a text's number, its format, and its values
        for number, text in enumerate(self._hollow.texts):
            if blanks := _ENCODED_BLANK.findall(text):
                form = _ENCODED_BLANK.sub(b"%b", text.replace(b"%", b"%%"))
                self._texts.append((number, form, itemgetter(*map(int, blanks))))
                self._fixed_size -= header_bytes(len(text)) + len(text)

    def runs(self, values: list[str]) -> list[Run]:
        found = self._runs.copy()
        for number, own, head in self._fields:
            found[number] = own.format(*values), found[number][1] if head is None else len(head.format(*values))
        return found

    def document(self, values: list[str], encoded: list[bytes]) -> Written:
        """None of them is empty."""
        if not self._has_fixed_marks:
            return to_document(self.runs(values))
        texts, size = list(self._hollow.texts), self._fixed_size
        for number, form, own_values in self._texts:
            texts[number] = text = form % own_values(encoded)
            size += header_bytes(len(text)) + len(text)
        return Written(size, self._hollow.marks, tuple(texts), self._hollow.heads)


class RenderedSkeleton(Skeleton):
    """For plain conversations, each of which is rendered to see whether it fits."""

    def __init__(self, hollow: list[Run], text: str) -> None:
        super().__init__(hollow)
        self._text = _as_format(text)

    def fitting(self, contents: list[str], text: str) -> list[Run] | None:
        """If the template has only put each content, or each trimmed, in its usual place."""
        for values in (contents, list(map(str.strip, contents))):
            if text == self._text.format(*values):
                return self.runs(values)
        return None


class WatchedSkeleton(Skeleton):
    """For conversations that the watcher's findings vouch for, which need no rendering."""

    def __init__(self, hollow: list[Run], findings: Findings, doubtful: Seeker, initials: str) -> None:
        """No value may hold what is `doubtful`, nor start with one of the `initials`."""
        super().__init__(hollow)
        self._trims = [methodcaller(*trim) for trim in findings.trims]
        self._as_json = [(filler(hollow), write) for hollow, write in findings.as_json]
        self._doubtful = doubtful
        self._initials = initials

    def vouched_for(self, values: list[Any], are_texts: bool) -> Written | None:
        if self._as_json or not are_texts:
            values = self._as_texts(values)
        try:
            encoded = list(map(str.encode, values))
        except UnicodeError:  # half of a surrogate pair
            return None
        if not all(encoded) or self._doubtful.finds(b"".join(encoded)):
            return None
        may_be_trimmed = self._trims and list(map(str.strip, values)) != values
        if may_be_trimmed and any(list(map(trim, values)) != values for trim in self._trims):
            return None
        if self._initials and any(value[0] in self._initials for value in values):
            return None
        return self.document(values, encoded)

    def _as_texts(self, values: list[Any]) -> list[str]:
        values = values.copy()
        for fill, write in self._as_json:
            values.append(write(fill(values)))
        return [value if type(value) is str else _as_text(value) for value in values]


def _as_text(value: Any) -> str:
    """An object or a list is written only as JSON, so any text will do for it."""
    return "{}" if isinstance(value, (dict, list)) else str(value)


def with_json_blanks(hollow: list[Run], text: str, findings: Findings) -> list[Run] | None:
    """The runs of `text`, with one blank for each value that is written as JSON, as the watcher saw it.

    None unless that accounts for every blank.
    """
    blanks = {}
    for number, (value, write) in enumerate(findings.as_json, findings.num_blanks):
        blanks[write(value)] = blank(number)

    def with_blanks(text: str) -> str:
        for written in sorted(blanks, key=len, reverse=True):
            text = text.replace(written, blanks[written])
        return with_text_blanks(text)

    if with_blanks(text) != with_text_blanks(findings.text):
        return None
    changed: list[Run] = []
    for item, start in hollow:
        if item == runs.DROPPED_REASONING:  # whether that is so depends on what else its turn says
            return None
        if isinstance(item, str):
            head, item = with_blanks(item[: start or 0]), with_blanks(item)
            if not item.startswith(head) or any(TRACE.search(BLANK.sub("", own)) for own in (head, item)):
                return None
            start = start and len(head)
        changed.append((item, start))
    return changed
