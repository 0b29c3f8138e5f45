/* Bare-metal firmware that runs a model once under QEMU. It reads the arena from `before.bin`,
 * and writes it to `after.bin`, followed by the stack's depth and the instruction counts.
 *
 * The build defines MODEL_RUN, ARENA_BYTES (guards included), GUARD_BYTES and STEPS, and the
 * board's COUNTERS and MEGAHERTZ. */
#include <stdint.h>

enum { SYS_OPEN = 1, SYS_PRINT = 4, SYS_WRITE = 5, SYS_READ = 6, SYS_EXIT = 0x18 };
enum { READ_BINARY = 1, WRITE_BINARY = 5, EXIT_OK = 0x20026, EXIT_FAULT = 0x20023 };
enum { STACK_WORDS = 1 << 16, PAINT = 0x5aa5c33c };

#define REGISTER(address) (*(volatile uint32_t *)(address))
#define TICKS REGISTER(COUNTERS + 0x18u)      /* at MEGAHERTZ; an instruction takes 128 ns */
#define HUNDREDTHS REGISTER(COUNTERS + 0x14u) /* 100 Hz; tells how often TICKS has wrapped */

void MODEL_RUN(void *arena);
extern uint32_t stack_top;

static struct {
    uint8_t arena[ARENA_BYTES];
    uint64_t stack_bytes, total, steps[STEPS];
} state __attribute__((aligned(64)));

static uint32_t host(uint32_t operation, const void *argument)
{
    register uint32_t r0 __asm__("r0") = operation;
    register const void *r1 __asm__("r1") = argument;
    __asm__ volatile("bkpt 0xab" : "+r"(r0) : "r"(r1) : "memory");
    return r0;
}

static void exchange(uint32_t operation, const char *file, uint32_t mode, uint32_t bytes)
{
    const uint32_t open[] = {(uint32_t)file, mode, __builtin_strlen(file)};
    const uint32_t transfer[] = {host(SYS_OPEN, open), (uint32_t)&state, bytes};
    host(operation, transfer);
}

static uint64_t instructions(uint64_t ticks)
{
    return (ticks * 125 + 8 * MEGAHERTZ) / (16 * MEGAHERTZ);
}

/* A profiled model calls this before each kernel: the time up to the next call is that step's. */
void harness_enter(int step)
{
    static uint32_t since;
    static int current = -1;
    const uint32_t now = TICKS;
    if (current >= 0) state.steps[current] += instructions(now - since);
    current = step;
    since = TICKS;
}

static void fault(void)
{
    host(SYS_PRINT, "the emulated core faulted");
    host(SYS_EXIT, (void *)EXIT_FAULT);
}

static void reset(void)
{
    uint32_t *sp, *deepest;
#ifdef __ARM_ARCH_6M__
    REGISTER(0xe000ed14) |= 8; /* the board's core is a Cortex-M3: trap unaligned access too */
#else
    REGISTER(0xe000ed88) |= 0xf << 20; /* firmware built for an FPU may spill to its registers */
#endif
    exchange(SYS_READ, "before.bin", READ_BINARY, ARENA_BYTES);
    __asm__ volatile("mov %0, sp" : "=r"(sp));
    for (int i = 1; i <= STACK_WORDS; i++) ((volatile uint32_t *)sp)[-i] = PAINT;

    const uint32_t coarse = HUNDREDTHS, start = TICKS;
    MODEL_RUN(state.arena + GUARD_BYTES);
    const uint32_t ticks = TICKS - start, hundredths = HUNDREDTHS - coarse;
    harness_enter(-1);

    for (deepest = sp - STACK_WORDS; *deepest == PAINT && deepest < sp;) deepest++;
    state.stack_bytes = 4 * (sp - deepest);
    const uint64_t wraps = ((uint64_t)hundredths * 10000 * MEGAHERTZ - ticks + (1u << 31)) >> 32;
    state.total = instructions((wraps << 32) + ticks);
    exchange(SYS_WRITE, "after.bin", WRITE_BINARY, sizeof state);
    host(SYS_EXIT, (void *)EXIT_OK);
}

__attribute__((section(".vectors"), used)) static const void *const vectors[] = {
    &stack_top, reset, fault, fault, fault, fault, fault};
