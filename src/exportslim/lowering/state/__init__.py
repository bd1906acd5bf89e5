"""The buffers that methods write: their names, first values, sharing, updates and storage."""
