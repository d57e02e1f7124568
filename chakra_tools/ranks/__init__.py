"""What only all ranks together can tell: process groups, matching collectives, and clocks."""
