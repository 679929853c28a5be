"""How a dot of f32 operands is computed as several passes of bf16 terms."""

# For each precision, the pairs of terms to multiply, in the order in which their dots are added.
# Term 0 is an operand rounded to bf16, and each later term is what is left, rounded likewise.
PASSES: dict[str, tuple[tuple[int, int], ...]] = {
    "default": ((0, 0),),
    "high": ((1, 0), (0, 1), (0, 0)),
    "highest": ((1, 1), (0, 2), (2, 0), (0, 1), (1, 0), (0, 0)),
}
