# A pretraining mix. The batch doubles after warm-up, and the last steps anneal towards the better data.
source:  # from `make demo`
  prose: {path: data/demo, weight: 0.8}
  code: {path: data/code.jsonl, weight: 0.2, max_epochs: 50}
tokenizer: openai-community/gpt2
seq_len: 512
batch_size: 4
global_batch_size: 8
steps: 200
holdout: 0.05
phases:
  - {step: 20, global_batch_size: 16}
  - {step: 160, weights: {prose: 0.4, code: 0.6}, ramp_steps: 20}
