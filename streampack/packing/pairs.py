"""A preference pair is one document to a packing: the chosen side, and then the rejected one, flagged SECOND.

Its numbers travel as 32 bits each, in `seq_len` further columns of its row, under the pair's own first tokens.
"""

import numpy as np

from streampack.core.tokens import CONTEXT, SECOND, Tokens

VALUE_NAMES = ("margin", "ref_chosen_logps", "ref_rejected_logps")  # each is NaN in a pair that lacks it
LEAST_TOKENS = 4  # each side has a target, and a token before it


def cut_off(tokens: Tokens, room: int) -> np.ndarray:
    """Mark the tokens that truncation takes from pairs. The longer answer gives way first, and the prompt never.

    A pair is marked whole if an answer would be left with nothing, or if it has reference log-probabilities,
    which are those of its whole answers.
    """
    assert tokens.labels is not None
    has_reference = ~np.isnan(tokens.labels.view(np.float32)[:, 1])
    is_cut = np.zeros(len(tokens.ids), bool)
    for pair in np.flatnonzero(tokens.lengths > room).tolist():
        start, stop = tokens.offsets[pair : pair + 2].tolist()
        middle = start + int(np.argmax(tokens.ids[start:stop] & SECOND))
        chosen, rejected = _answer_length(tokens.ids[start:middle]), _answer_length(tokens.ids[middle:stop])
        answers_room = room - (stop - start - chosen - rejected)
        if answers_room < 2 or has_reference[pair]:
            is_cut[start:stop] = True
            continue
        kept_chosen = min(chosen, max(answers_room // 2, answers_room - rejected))
        is_cut[middle - chosen + kept_chosen : middle] = True
        is_cut[stop - rejected + answers_room - kept_chosen : stop] = True
    return is_cut


def _answer_length(side: np.ndarray) -> int:
    return len(side) - int(np.argmax(side & CONTEXT == 0))
