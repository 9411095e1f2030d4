# Chat fine-tuning: whole conversations packed by best fit, with loss on the assistant's turns.
source: data/chat.jsonl  # from `make demo`
tokenizer: HuggingFaceTB/SmolLM2-135M-Instruct
seq_len: 2048
batch_size: 1
global_batch_size: 8
epochs: 2
holdout: 0.05
objective: {kind: chat, train_on: assistant}
packing: {kind: best_fit, overflow: truncate}
