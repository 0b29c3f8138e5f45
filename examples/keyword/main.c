/* Firmware that names the word in a WAV file. Semihosting stands in for a microphone and a UART. */
#include <stdio.h>
#include <string.h>

#include "keyword.h"

static const char *const WORDS[] = {"silence", "yes", "no", "go", "up", "stop"};
static KEYWORD_ARENA(arena);

/* The first stack, and the C library's entry. */
extern void _start(void);
__attribute__((section(".vectors"), used)) static void (*const VECTORS[])(void) = {
    (void (*)(void))0x20400000, _start};

/* Leave `file` at its first sample, and give their number; 0 unless they are 16-bit mono, 16 kHz. */
static uint32_t find_samples(FILE *file)
{
    struct { char name[4]; uint32_t size; } chunk;
    struct { uint16_t coding, channels; uint32_t rate, bytes; uint16_t block, bits; } format = {0};
    fseek(file, 12, SEEK_SET);
    while (fread(&chunk, sizeof chunk, 1, file)) {
        const long end = ftell(file) + chunk.size + (chunk.size & 1);
        if (!memcmp(chunk.name, "data", 4))
            return format.channels == 1 && format.rate == 16000 && format.bits == 16 ? chunk.size / 2 : 0;
        if (!memcmp(chunk.name, "fmt ", 4) && !fread(&format, sizeof format, 1, file)) break;
        fseek(file, end, SEEK_SET);
    }
    return 0;
}

int main(void)
{
    FILE *file = fopen("word.wav", "rb");
    const uint32_t count = file ? find_samples(file) : 0;
    if (!count) {
        puts("word.wav must hold 16-bit samples at 16 kHz, in one channel");
        return 1;
    }
    /* The samples go in as they are. A short recording ends in silence. */
    int16_t *samples = KEYWORD_INPUT_DATA(arena);
    memset(samples, 0, KEYWORD_INPUT_SIZE * sizeof *samples);
    fread(samples, sizeof *samples, count < KEYWORD_INPUT_SIZE ? count : KEYWORD_INPUT_SIZE, file);

    keyword_invoke(arena);

    const keyword_output_t *scores = KEYWORD_OUTPUT_DATA(arena);
    int best = 0;
    for (int i = 1; i < KEYWORD_OUTPUT_SIZE; i++)
        if (scores[i] > scores[best]) best = i;
    puts(WORDS[best]);
    return 0;
}
