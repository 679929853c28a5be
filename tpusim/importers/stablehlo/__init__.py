"""StableHLO, as text or bytecode. jaxlib parses it, and a table of rules traces it."""
