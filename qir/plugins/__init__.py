"""The hooks, and the registry that finds plugins and asks them what they provide."""
