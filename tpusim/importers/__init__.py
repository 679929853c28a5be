"""Other people's programs: JAX and Pallas, StableHLO, and SCALE-Sim's topologies."""
