"""The intermediate form: a `torch.fx` graph, and what is known of each node."""
