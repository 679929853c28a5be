"""Groups a graph's ops, and turns each group into an ordinary kernel."""
