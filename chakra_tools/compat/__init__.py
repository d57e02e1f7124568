"""What only Chakra's commands need: text workloads, example graphs, and a timeline from a bare log."""
