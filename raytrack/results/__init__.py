"""Read what a sweep has stored, and work out what it found. Nothing here needs Ray, or changes the sweep."""
