"""What all stages share: tokens, records, names, keyed draws and retries."""
