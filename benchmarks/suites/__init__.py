"""Each suite measures its cases one by one, and draws tables from the results."""
