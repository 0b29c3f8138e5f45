"""The ways to choose widths, which the `by` option of `mixed` names."""
