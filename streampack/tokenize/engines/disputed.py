"""Find the code points on which a fast engine and `tokenizers` disagree, because their Unicode tables differ.

The text around one goes to `tokenizers`. `make sweep` tries every code point, and lists any
that are missing here. `make test` runs the sweep too whenever an engine's version has changed.
"""

import numpy as np

from streampack.core.tokens import distinct, lengths_of, offsets_of
from streampack.tokenize.engines import rules
from streampack.tokenize.engines.base import JOINT

_BYTES_PER_VISIT = 1000  # of which a pass with arrays takes as long as one visit

# Letters and numbers that gigatoken knows and tokenizers does not.
NEW_LETTERS = """
88F C5C CDC A7CE-A7CF A7D2 A7D4 A7F1 10940-10959 10EC5-10EC7 11DB0-11DDB 11DE0-11DE9 16EA0-16EB8
16EBB-16ED3 16FF2-16FF6 187F8-187FF 18D09-18D1E 18D80-18DF2 1E6C0-1E6DE 1E6E0-1E6E2 1E6E4-1E6E5
1E6E7-1E6ED 1E6F0-1E6F4 1E6FE-1E6FF 2B73A-2B73F 2CEA2-2CEAD 323B0-33479
"""

# Combining marks and compositions that gigatoken's NFC knows and tokenizers 0.23's does not.
NEW_MARKS = """
7FD 897-89F 8CA-8D3 9FE C3C D3B-D3C EBA 1715 1ABF-1ADD 1AE0-1AEB 1DF6-1DFA A82C 105C9 105D2 105DA 105E4
10D24-10D27 10D69-10D6D 10EAB-10EAC 10EFA-10EFB 10EFD-10EFF 10F46-10F50 10F82-10F85 11070 1133B
11382-113C9 113CE-113D0 1145E 11839-1183A 11930 11935 11938 1193D-1193E 11943 119E0 11A34 11A47 11A99
11D42 11D44-11D45 11D97 11F41-11F42 1611E-16129 1612F 16D63-16D6A 16FF0-16FF1 1E08F 1E130-1E136 1E2AE
1E2EC-1E2EF 1E4EC-1E4EF 1E5EE-1E5EF 1E6E3 1E6E6 1E6EE-1E6EF 1E6F5
"""

# Punctuation that tokenizers 1.x knows and nanotoken does not.
NEW_PUNCTUATION = """
61D 9FD A76 C77 C84 166D 1B4E-1B4F 1B7D-1B7F 2E43-2E4F 2E52-2E5D 10D6E 10EAD 10F55-10F59 10F86-10F89 111C9
113D4-113D5 113D7-113D8 1144B-1144F 1145A-1145B 1145D 11660-1166C 116B9 1183B 11944-11946 119E2
11A3F-11A46 11A9A-11A9C 11A9E-11AA2 11B00-11B09 11BE1 11C41-11C45 11C70-11C71 11EF7-11EF8 11F43-11F4F
11FFF 12FF1-12FF2 16D6D-16D6F 16E97-16E9A 16FE2 1E5FF 1E95E-1E95F
"""


# For the rules that tell marks, or upper and lower case, from other characters.
NEW_MARKS_AND_CASES = """
295 1ACF-1ADD 1AE0-1AEB 10EFA-10EFB 11B60-11B67 1E6E3 1E6E6 1E6EE-1E6EF 1E6F5
"""

# For the rule that tells punctuation and symbols from other characters.
NEW_SYMBOLS = """
FBC3-FBD2 FD90-FD91 FDC8-FDCE 10ED0-10ED8 1CCFA-1CCFC 1CEBA-1CED0 1CEE0-1CEF0 1F6D8 1F777-1F77A
1F8D0-1F8D8 1FA54-1FA57 1FA8A 1FA8E 1FAC8 1FACD 1FAEA 1FAEF 1FBFA
"""
# These two start with the same byte as dashes and quotes, so the engine finds them far sooner, as added tokens.
NEW_SYMBOLS_AMONG_PUNCTUATION = "\u20c1\u2b96"


def for_rule(patterns: tuple[str, ...]) -> str:
    if patterns == rules.DEEPSEEK:
        return NEW_LETTERS + NEW_MARKS_AND_CASES + NEW_SYMBOLS
    if any(r"\p{M}" in pattern for pattern in patterns):
        return NEW_LETTERS + NEW_MARKS_AND_CASES
    return NEW_LETTERS


class CodePoints:
    """This set of code points can be looked for in UTF-8 without decoding it."""

    def __init__(self, listing: str) -> None:
        self._is_listed = np.zeros(0x110000, bool)
        for span in listing.split():
            first, _, last = span.partition("-")
            self._is_listed[int(first, 16) : int(last or first, 16) + 1] = True
        self._starts = {chr(point).encode()[:2] for point in np.flatnonzero(self._is_listed)}
        self._leads = sorted({start[0] for start in self._starts})
        self._may_start = np.zeros((256, 256), bool)
        for start in self._starts:
            self._may_start[start[0], start[1]] = True

    def find(self, texts: list[bytes], joined: bytes) -> list[int]:
        """List the indices of the texts that hold such a code point. `joined` is them all, with a joint after each."""
        if not self._may_be_in(joined):
            return []
        data = np.frombuffer(joined, np.uint8)
        at = (data >= self._leads[0]).nonzero()[0]
        at = at[self._may_start[data[at], data[at + 1]]]
        lead = data[at].astype(np.int32)
        points = (lead & np.where(lead < 0xE0, 0x1F, 0x0F)) << 6 | data[at + 1] & 0x3F
        points = np.where(lead >= 0xE0, points << 6 | data[at + 2] & 0x3F, points)
        points = np.where(lead >= 0xF0, points << 6 | data[at + 3] & 0x3F, points)
        hits = at[self._is_listed[points]]
        if not len(hits):
            return []
        offsets = offsets_of(lengths_of(texts) + len(JOINT))
        return list(distinct(offsets.searchsorted(hits, "right") - 1).tolist())

    def _may_be_in(self, data: bytes) -> bool:
        """Look for the code points' first bytes, which in most text are so rare that a loop is quickest."""
        visits_left = len(data) // _BYTES_PER_VISIT
        for lead in self._leads:
            at = data.find(lead)
            while at >= 0:
                if not visits_left or data[at : at + 2] in self._starts:
                    return True
                visits_left -= 1
                at = data.find(lead, at + 2)
        return False
