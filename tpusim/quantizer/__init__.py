"""`quantize`: the same program, with scaled narrow operands in its products."""
