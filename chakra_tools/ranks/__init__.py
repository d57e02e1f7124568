"""What only all ranks together can tell: groups, matching calls, clocks."""
