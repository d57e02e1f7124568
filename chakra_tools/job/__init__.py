"""Many ranks: finding their files, converting them side by side, and making them agree."""
