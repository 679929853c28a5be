"""From a kernel to VLIW bundles. `program` lists the stages."""
