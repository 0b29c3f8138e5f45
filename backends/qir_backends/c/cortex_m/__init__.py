"""The Cortex-M targets.

`selection` chooses among the kernels `dot`, `winograd`, `depthwise`, `lookup` and `pools`; their
inner loops are generated assembly. `limits` holds a program to the device's memory, and `bench`
measures it under `emulator`.
"""
