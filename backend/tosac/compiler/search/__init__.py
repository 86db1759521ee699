"""`metric` and `min_sqnr_db`: the search for the cheapest precisions that hold what the user asks for."""
