"""Control flow: each subgraph becomes a nested FX graph (see `graph.control`)."""
