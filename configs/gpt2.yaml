# Causal pretraining: documents end to end, cut into full rows.
source: data/demo  # from `make demo`
tokenizer: openai-community/gpt2
seq_len: 2048
batch_size: 8
steps: 300
