"""A job on other hardware or at other speeds, and its step time with a range."""
