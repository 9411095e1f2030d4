# RoBERTa: rows of whole sentences that may cross documents, masked afresh each time.
source: data/demo  # from `make demo`
tokenizer: FacebookAI/roberta-base
seq_len: 512
batch_size: 16
packing: sentences
objective: mlm
