"""Mixed precision. A strategy proposes widths, and one `Search` builds and judges the programs."""
