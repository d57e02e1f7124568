"""What ASTRA-sim demands: stand-ins, order, starter files, check and repair."""
