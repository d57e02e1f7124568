"""The graph model, the .et codec, and what ASTRA-sim demands of a graph."""
