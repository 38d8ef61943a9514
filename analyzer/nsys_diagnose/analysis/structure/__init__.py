"""How a run is built: its loops and steps, and the window that is judged."""
