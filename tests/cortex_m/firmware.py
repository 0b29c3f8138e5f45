"""Firmware for QEMU's MPS2 board, built as a user would: with newlib's start-up code."""

QEMU = (
    "qemu-system-arm",
    "-M",
    "mps2-an386",
    "-display",
    "none",
    "-monitor",
    "none",
    "-nic",
    "none",
)
QEMU += ("-semihosting-config", "enable=on,target=native")
MACHINE = ("-mcpu=cortex-m4", "-mthumb")
LINK = ("--specs=rdimon.specs", "-Wl,--section-start=.vectors=0")
VECTORS = """
void _start(void);
static void halt(void) { for (;;) __asm__("wfi"); }
__attribute__((section(".vectors"), used)) void (*const vectors[])(void) = {
    (void (*)(void))0x20400000, _start, halt, halt};
"""
