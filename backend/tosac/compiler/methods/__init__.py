"""Several entry points over one set of weights and one state."""
