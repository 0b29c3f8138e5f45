"""What plugins provide, the hooks for it, and the registry that finds them."""
