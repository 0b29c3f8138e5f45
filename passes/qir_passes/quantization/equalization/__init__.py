"""Changes to a float network that let one step serve a whole tensor."""
