/* Arm's MPS boards, as QEMU models them. Constants go to the largest memory. */
MEMORY
{
    VECTORS : ORIGIN = vectors_origin, LENGTH = 1K
    CODE : ORIGIN = code_origin, LENGTH = 4M - 1K
    RAM : ORIGIN = ram_origin, LENGTH = 4M
    CONSTANTS : ORIGIN = constants_origin, LENGTH = 16M
}
SECTIONS
{
    .vectors : { KEEP(*(.vectors)) } > VECTORS
    .text : { *(.text*) } > CODE
    .rodata : { *(.rodata*) } > CONSTANTS
    .data : { *(.data*) } > RAM
    .bss : { *(.bss*) *(COMMON) } > RAM
    stack_top = ORIGIN(RAM) + LENGTH(RAM);
    /DISCARD/ : { *(.ARM.exidx*) }
}
