# GLUE-style fine-tuning on a pair of texts.
source: data/pairs.jsonl  # from `make demo`
tokenizer: google-bert/bert-base-uncased
seq_len: 128
batch_size: 32
epochs: 3
text_field: title
objective: {kind: classify, pair_field: body, label_field: label}
