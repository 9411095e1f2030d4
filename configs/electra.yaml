# ELECTRA: 85% masked, none random, 15% kept. The discriminator compares with `batch.original_ids`.
source: data/demo  # from `make demo`
tokenizer: google-bert/bert-base-uncased
seq_len: 128
batch_size: 32
packing: sentences
objective: {kind: mlm, mask_share: 0.85, random_share: 0}
