"""What happened when: operations joined to their launches, clocks corrected, waits and threads."""
