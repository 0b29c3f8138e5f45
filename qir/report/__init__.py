"""Where a program loses accuracy and spends memory: as a table, and as one offline page."""
