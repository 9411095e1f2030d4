"""Producers read rows from the lanes, and a delivery puts them in slot order for the batches."""
