# BERT with whole-word masking: each row holds sentences of one document.
source: data/demo  # from `make demo`
tokenizer: google-bert/bert-base-uncased
seq_len: 128
batch_size: 32
packing: {kind: sentences, across_documents: false}
objective: {kind: mlm, unit: word}
