"""Numbers about a replay, never their layout."""
