"""Where jobs go in a cluster, and what they leave stranded."""
