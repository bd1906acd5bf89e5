"""FX graphs and exported programs: how to read them, and the one editor that changes them."""
