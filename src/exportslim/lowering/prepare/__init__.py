"""Bringing an exported program into the form that the other stages expect."""
