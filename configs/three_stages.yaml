# A whole run: a web and code mix, an anneal that adds chats, and a long-context phase.
source:  # from `make demo`
  web: {path: data/demo, weight: 0.8}
  code:
    path: data/code.jsonl
    weight: 0.2
    # StarCoder's, Qwen's and DeepSeek's sentinels are found by themselves. SmolLM2 has none, so it lends three.
    objective: {kind: causal, fim: 0.5, fim_tokens: [<jupyter_start>, <jupyter_text>, <jupyter_code>]}
  chats: {path: data/chat.jsonl, weight: 0, objective: chat, packing: {kind: best_fit, overflow: truncate}}
tokenizer: HuggingFaceTB/SmolLM2-135M-Instruct
eos: <|endoftext|>
seq_len: 256
batch_size: 1
global_batch_size: 16
steps: 120
holdout: 0.05
phases:
  - {step: 80, weights: {web: 0.5, code: 0.3, chats: 0.2}, ramp_steps: 10}
  - {step: 110, seq_len: 1024, global_batch_size: 6, packing: best_fit}
