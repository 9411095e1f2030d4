"""Find a tokenizer's files, and read its vocabulary and its special tokens from them."""
