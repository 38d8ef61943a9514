"""What the busy time did: kernels, copies, the roofline and utilisation."""
