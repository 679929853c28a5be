"""Groups a graph's ops into fusions, each of which runs as one kernel."""
