"""A program as a part of someone's firmware.

`header` declares what `entry_points` defines, and `reals` adds its conversions. `packages` lays
both files out for a build system. `harness` is the code with which a board answers `board`.
"""
