"""Turns a fusion into a kernel: what each op needs of its operands for a tile of its result."""
