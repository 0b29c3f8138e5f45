/* Bare-metal firmware that runs a model under QEMU. `before.bin` holds the state, and then an arena
 * for each of RUNS calls. After each, `after.bin` gets the arena, the state, the stack's depth and
 * the instruction counts.
 *
 * The build defines MODEL_RUN, ARENA_BYTES (guards included), STATE_BYTES, GUARD_BYTES, RUNS and
 * STEPS; the board's COUNTERS and MEGAHERTZ; and MODEL_RESET if there is state. */
#include <stdint.h>

enum { SYS_OPEN = 1, SYS_PRINT = 4, SYS_WRITE = 5, SYS_READ = 6, SYS_EXIT = 0x18 };
enum { READ_BINARY = 1, WRITE_BINARY = 5, EXIT_OK = 0x20026, EXIT_FAULT = 0x20023 };
enum { STACK_WORDS = 1 << 14, PAINT = 0x5aa5c33c };

#define REGISTER(address) (*(volatile uint32_t *)(address))
#define TICKS REGISTER(COUNTERS + 0x18u)      /* at MEGAHERTZ; an instruction takes 128 ns */
#define HUNDREDTHS REGISTER(COUNTERS + 0x14u) /* 100 Hz; tells how often TICKS has wrapped */

#ifdef MODEL_RESET
void MODEL_RESET(void *state), MODEL_RUN(void *state, void *arena);
#define RUN(arena) MODEL_RUN(record.state, arena)
#else
void MODEL_RUN(void *arena);
#define RUN MODEL_RUN
#endif
extern uint32_t stack_top;

static struct {
    uint8_t arena[ARENA_BYTES], state[STATE_BYTES + GUARD_BYTES];
    uint64_t stack_bytes, total, steps[STEPS];
} record __attribute__((aligned(64)));

static uint32_t host(uint32_t operation, const void *argument)
{
    register uint32_t r0 __asm__("r0") = operation;
    register const void *r1 __asm__("r1") = argument;
    __asm__ volatile("bkpt 0xab" : "+r"(r0) : "r"(r1) : "memory");
    return r0;
}

static uint32_t open_file(const char *name, uint32_t mode)
{
    return host(SYS_OPEN, (const uint32_t[]){(uint32_t)name, mode, __builtin_strlen(name)});
}

static void transfer(uint32_t operation, uint32_t file, void *data, uint32_t bytes)
{
    host(operation, (const uint32_t[]){file, (uint32_t)data, bytes});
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
    if (current >= 0) record.steps[current] += instructions(now - since);
    current = step;
    since = TICKS;
}

static void fault(void)
{
    host(SYS_PRINT, "the emulated core faulted");
    host(SYS_EXIT, (void *)EXIT_FAULT);
}

__attribute__((noinline)) static void measure(void)
{
    uint32_t *sp, *deepest;
    for (int i = 0; i < STEPS; i++) ((volatile uint64_t *)record.steps)[i] = 0;
    __asm__ volatile("mov %0, sp" : "=r"(sp));
    for (int i = 1; i <= STACK_WORDS; i++) ((volatile uint32_t *)sp)[-i] = PAINT;

    const uint32_t coarse = HUNDREDTHS, start = TICKS;
    RUN(record.arena + GUARD_BYTES);
    const uint32_t ticks = TICKS - start, hundredths = HUNDREDTHS - coarse;
    harness_enter(-1);

    for (deepest = sp - STACK_WORDS; *deepest == PAINT && deepest < sp;) deepest++;
    record.stack_bytes = 4 * (sp - deepest);
    const uint64_t wraps = ((uint64_t)hundredths * 10000 * MEGAHERTZ - ticks + (1u << 31)) >> 32;
    record.total = instructions((wraps << 32) + ticks);
}

static void reset(void)
{
#ifdef __ARM_ARCH_6M__
    REGISTER(0xe000ed14) |= 8; /* the board's core is a Cortex-M3: trap unaligned access too */
#else
    REGISTER(0xe000ed88) |= 0xf << 20; /* firmware built for an FPU may spill to its registers */
#endif
    const uint32_t before = open_file("before.bin", READ_BINARY);
    const uint32_t after = open_file("after.bin", WRITE_BINARY);
    transfer(SYS_READ, before, record.state, sizeof record.state);
#ifdef MODEL_RESET
    MODEL_RESET(record.state);
#endif
    for (int run = 0; run < RUNS; run++) {
        transfer(SYS_READ, before, record.arena, ARENA_BYTES);
        measure();
        transfer(SYS_WRITE, after, &record, sizeof record);
    }
    host(SYS_EXIT, (void *)EXIT_OK);
}

__attribute__((section(".vectors"), used)) static const void *const vectors[] = {
    &stack_top, reset, fault, fault, fault, fault, fault};
