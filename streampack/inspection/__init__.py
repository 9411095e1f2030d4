"""Look at a stream without training on it: where its tokens come from, and how many there are."""
