"""Where the step goes, as text, JSON, HTML, a Perfetto timeline or a drawing."""
