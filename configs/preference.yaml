# DPO or a reward model: whole pairs packed by best fit, with each prompt written once.
source: data/preferences.jsonl  # from `make demo`
tokenizer: HuggingFaceTB/SmolLM2-135M-Instruct
seq_len: 2048
batch_size: 1
global_batch_size: 2
epochs: 1
objective: {kind: preference, share_prompt: true, dense_mask: false}  # for a model under `streampack.isolate`
packing: {kind: best_fit, overflow: drop}
