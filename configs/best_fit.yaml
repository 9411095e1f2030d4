# Whole documents, with as little padding as possible.
source: data/demo  # from `make demo`
tokenizer: openai-community/gpt2
seq_len: 2048
batch_size: 8
packing: best_fit
bos: true
