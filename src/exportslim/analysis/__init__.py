"""Facts about a graph that passes consult. Nothing here changes one."""
