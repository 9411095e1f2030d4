"""States and manifests keep their fingerprints under these names.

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
CLASSES = "labels or regression"
FIM = "fim"
ROW_ORDER = "row_order"
SPECIAL_TOKENS = "special_tokens"
SINCE_VERSION_2 = (CLASSES,)

# Of a source. A state lists their values in this order.
DATA = "data"
PARSING = "text_field, document, encoding or separator"
FILTERS = "where or transform"
SHARE = "split, holdout or subsample"
NUM_REQUIRED = 4
# Since version 2. Either is empty where it was not taken, and then rules nothing out.
CONTENT = "data (a file was edited)"
TRANSFORM = "transform (it gives other documents)"
RECIPE = "packing, objective or seq_len of its own"
