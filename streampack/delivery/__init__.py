"""Rows from lanes to batches: producers read them, and a delivery puts them in slot order."""
