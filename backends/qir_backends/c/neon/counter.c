/* A plugin for QEMU's user mode. Whenever the emulated program calls getppid(), it writes a line
 * with the instructions since the last call to the file that QIR_COUNTS names. */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

#define GETPPID 173

/* QEMU's header is not packaged, so the little that is used of it is declared here. */
typedef uint64_t Plugin;
typedef struct Block Block;
size_t qemu_plugin_tb_n_insns(const Block *);
void qemu_plugin_register_vcpu_tb_trans_cb(Plugin, void (*)(Plugin, Block *));
void qemu_plugin_register_vcpu_tb_exec_cb(Block *, void (*)(unsigned, void *), int, void *);
void qemu_plugin_register_vcpu_syscall_ret_cb(Plugin, void (*)(Plugin, unsigned, int64_t, int64_t));

int qemu_plugin_version = INTERFACE_VERSION;

static FILE *counts;
static unsigned long long executed;

static void on_execution(unsigned cpu, void *length)
{
    executed += (uintptr_t)length;
}

static void on_translation(Plugin plugin, Block *block)
{
    void *const length = (void *)qemu_plugin_tb_n_insns(block);
    qemu_plugin_register_vcpu_tb_exec_cb(block, on_execution, 0, length);
}

static void on_return(Plugin plugin, unsigned cpu, int64_t number, int64_t result)
{
    if (number != GETPPID)
        return;
    fprintf(counts, "%llu\n", executed);
    fflush(counts);
    executed = 0;
}

int qemu_plugin_install(Plugin plugin, const void *info, int argc, char **argv)
{
    counts = fopen(getenv("QIR_COUNTS"), "w");
    qemu_plugin_register_vcpu_tb_trans_cb(plugin, on_translation);
    qemu_plugin_register_vcpu_syscall_ret_cb(plugin, on_return);
    return !counts;
}
