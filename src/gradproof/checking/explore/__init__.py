"""`explore`: the search for sizes and values at which a check fails."""
