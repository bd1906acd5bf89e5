"""What each operator does to axes, said once."""
