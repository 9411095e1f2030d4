# Row j of each step continues row j of the step before, as `inputs` and `targets`.
source: data/demo  # from `make demo`
tokenizer: openai-community/gpt2
seq_len: 70
batch_size: 20
shuffle: false
packing: {kind: concat, contiguous: true}
objective: {kind: causal, isolate: false, shift: true}
