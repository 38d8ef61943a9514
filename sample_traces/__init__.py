"""Small simulated traces, and the simulator that writes them."""
