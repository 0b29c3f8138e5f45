"""Instructions on emulated Arm64 cores, for qir and its peers."""
