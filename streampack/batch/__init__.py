"""A batch is a dict of exactly what a model takes. All else is an attribute, computed when asked for."""

from streampack.batch.batch import Batch, delivery_of, details_of, with_details
from streampack.batch.details import Details

__all__ = ["Batch", "Details", "delivery_of", "details_of", "with_details"]
