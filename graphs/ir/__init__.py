"""What the stages hand on: the networkx graph, its symbolic sizes and its constants."""
