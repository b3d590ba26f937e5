#include "crc.h"

#if defined(__x86_64__)
#include <nmmintrin.h>
#define HARDWARE __attribute__((target("sse4.2")))
#define HARDWARE_PRESENT (__builtin_cpu_init(), __builtin_cpu_supports("sse4.2"))
#define ADD_WORD(crc, word) _mm_crc32_u64(crc, word)
#define ADD_BYTE(crc, byte) _mm_crc32_u8((uint32_t)(crc), byte)
#else
#include <arm_acle.h>
#include <sys/auxv.h>
#define HARDWARE __attribute__((target("+crc")))
#define HARDWARE_PRESENT (getauxval(AT_HWCAP) & HWCAP_CRC32)
#define ADD_WORD(crc, word) __crc32cd((uint32_t)(crc), word)
#define ADD_BYTE(crc, byte) __crc32cb((uint32_t)(crc), byte)
#endif

static bool in_hardware;
static uint32_t table[256];

__attribute__((constructor)) static void start(void)
{
    in_hardware = HARDWARE_PRESENT;
    for (uint32_t byte = 0; byte < 256; byte++) {
        uint32_t crc = byte;
        for (int bit = 0; bit < 8; bit++) crc = crc >> 1 ^ (crc & 1 ? 0x82F63B78u : 0);
        table[byte] = crc;
    }
}

HARDWARE static uint32_t add_in_hardware(uint64_t crc, const uint8_t *data, size_t bytes)
{
#pragma GCC unroll 8
    for (; bytes >= 8; data += 8, bytes -= 8) {
        uint64_t word;
        memcpy(&word, data, 8);
        crc = ADD_WORD(crc, word);
    }
    while (bytes--) crc = ADD_BYTE(crc, *data++);
    return (uint32_t)crc;
}

static uint32_t add(uint32_t crc, const uint8_t *data, size_t bytes)
{
    if (in_hardware) return add_in_hardware(crc, data, bytes);
    while (bytes--) crc = crc >> 8 ^ table[(crc ^ *data++) & 255];
    return crc;
}

uint32_t ev_crc(const void *data, size_t bytes) { return ~add(~0u, data, bytes); }

uint32_t ev_crc_record(int64_t id, const void *record, size_t bytes)
{
    return ~add(add(~0u, (const uint8_t *)&id, sizeof id), record, bytes);
}
