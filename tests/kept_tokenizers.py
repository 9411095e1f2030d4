"""Loading a real tokenizer takes half a second, so the tests that only use one share it."""

from functools import lru_cache

import msgspec
from helpers import BERT, GPT2, MODERNBERT, ROBERTA, SMOLLM2, T5, XLMR

from streampack.storage.memo import Memo
from streampack.tokenize import load_tokenizer
from streampack.tokenize.pretrained import _Encoder

_load_by_name = lru_cache(16)(load_tokenizer)
_build_encoder = _Encoder.__init__
_encoders = Memo(12)


def load(source, *options):
    is_known = isinstance(source, str) and source in (BERT, GPT2, MODERNBERT, ROBERTA, SMOLLM2, T5, XLMR)
    return (_load_by_name if is_known else load_tokenizer)(source, *options)


def build_encoder(encoder, spec):
    """Objects and folders are read every time, and share only the engine of an equal tokenizer.json."""

    def build():
        _build_encoder(encoder, spec)
        return dict(vars(encoder))

    vars(encoder).update(_encoders.get(msgspec.json.encode(spec), build))
