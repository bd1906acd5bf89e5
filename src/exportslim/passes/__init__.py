"""The single passes."""
