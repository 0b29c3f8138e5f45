"""The Cortex-M targets.

`selection` chooses among the kernels `dot`, `depthwise` and `lookup`, whose tiles are generated
assembly; `limits` holds a program to the device's memory; `bench` measures it under `emulator`.
"""
