"""Text, the page, Perfetto traces and drawings."""
