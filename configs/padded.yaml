# One document a row, with like lengths together and no more padding than the batch needs.
source: data/demo  # from `make demo`
tokenizer: openai-community/gpt2
seq_len: 512
batch_size: 32
packing: {kind: none, pad_to: 8, sort_by_length: true}
