"""Read a model: its file, its graphs and nodes, and the attributes that several op types share."""
