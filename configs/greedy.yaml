# Whole documents in order, at most four a row; those that do not fit a row are cut short.
source: data/demo  # from `make demo`
tokenizer: openai-community/gpt2
seq_len: 1024
batch_size: 8
packing: {kind: greedy, max_docs: 4, overflow: truncate}
