"""What ASTRA-sim's packet-level backend needs: the real links, a workload that it can run, and someone to end it."""
