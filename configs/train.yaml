# For tools/train.py: a run with gradient accumulation, and a validation split of its own shape.
source: data/demo  # from `make demo`
tokenizer: bytes
seq_len: 256
batch_size: 2
global_batch_size: 16
steps: 100
holdout: 0.05
splits:
  validation:
    seq_len: 512
