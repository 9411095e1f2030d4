"""This package makes one source's rows: its units are dealt to lanes, which shuffle, tokenize and pack them."""
