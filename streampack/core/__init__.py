"""All stages share these modules for tokens, records, names, keyed draws and retries."""
