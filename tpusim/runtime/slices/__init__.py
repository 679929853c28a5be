"""One program on every chip of a slice, with one clock and the links between the chips."""
