"""The names under which states and manifests keep their fingerprints.

They read like words for people, and errors show them, but they are a stored format: never change one.
"""

# Of the whole stream.
SEED = "seed"
SHUFFLE = "shuffle"
TOKENIZER = "tokenizer"
PACKING = "packing"
SEQ_LEN = "seq_len"
FRAMING = "bos or eos"
OBJECTIVE = "objective"
KIND_OF_END = "kind of end (epochs or steps)"
PHASES = "phases"

# Of a source. A state lists their values in this order.
DATA = "data"
PARSING = "text_field, document, encoding or separator"
FILTERS = "where or transform"
SHARE = "split, holdout or subsample"
