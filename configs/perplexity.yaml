# Strided perplexity: each token is scored once, with at least 512 tokens before it.
source: data/demo  # from `make demo`
tokenizer: openai-community/gpt2
seq_len: 1024
batch_size: 4
shuffle: false
packing: {kind: window, stride: 512}
objective: {kind: causal, isolate: false}
