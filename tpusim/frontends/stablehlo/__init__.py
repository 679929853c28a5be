"""Programs from StableHLO, as text or bytecode."""
