"""The interconnect: slices, their links, and collectives as transfers on them."""
