"""Our steps inside ``to_executorch``. Each hook takes a configuration and returns one that runs it."""
