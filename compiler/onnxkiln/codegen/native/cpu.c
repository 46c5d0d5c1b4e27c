/* Whether this processor has the features that generated code needs. */
#include "support.h"

#ifdef __x86_64__
#include <cpuid.h>

enum { EAX, EBX, ECX, EDX };
/* The bits of XCR0 that tell whether the system saves a feature's registers. */
enum { XMM = 0, YMM = 0x06, ZMM = 0xE6 };

static const struct { const char *name; uint32_t leaf, subleaf, word, mask, registers; } known[] = {
    {"sse3", 1, 0, ECX, bit_SSE3, XMM},
    {"ssse3", 1, 0, ECX, bit_SSSE3, XMM},
    {"sse4.1", 1, 0, ECX, bit_SSE4_1, XMM},
    {"sse4.2", 1, 0, ECX, bit_SSE4_2, XMM},
    {"cx16", 1, 0, ECX, bit_CMPXCHG16B, XMM},
    {"popcnt", 1, 0, ECX, bit_POPCNT, XMM},
    {"movbe", 1, 0, ECX, bit_MOVBE, XMM},
    {"sahf", 0x80000001, 0, ECX, bit_LAHF_LM, XMM},
    {"lzcnt", 0x80000001, 0, ECX, bit_LZCNT, XMM},
    {"bmi", 7, 0, EBX, bit_BMI, XMM},
    {"bmi2", 7, 0, EBX, bit_BMI2, XMM},
    {"avx", 1, 0, ECX, bit_AVX, YMM},
    {"fma", 1, 0, ECX, bit_FMA, YMM},
    {"f16c", 1, 0, ECX, bit_F16C, YMM},
    {"avx2", 7, 0, EBX, bit_AVX2, YMM},
    {"avxvnni", 7, 1, EAX, 1 << 4, YMM},
    {"avx512f", 7, 0, EBX, bit_AVX512F, ZMM},
    {"avx512bw", 7, 0, EBX, bit_AVX512BW, ZMM},
    {"avx512cd", 7, 0, EBX, bit_AVX512CD, ZMM},
    {"avx512dq", 7, 0, EBX, bit_AVX512DQ, ZMM},
    {"avx512vl", 7, 0, EBX, bit_AVX512VL, ZMM},
    {"avx512vnni", 7, 0, ECX, bit_AVX512VNNI, ZMM},
    {"avx512bf16", 7, 1, EAX, 1 << 5, ZMM},
};

static uint32_t cpuid(uint32_t leaf, uint32_t subleaf, int word) {
    uint32_t words[4] = {0}; /* They stay zero for a leaf that the processor lacks. */
    __get_cpuid_count(leaf, subleaf, &words[EAX], &words[EBX], &words[ECX], &words[EDX]);
    return words[word];
}

static uint32_t saved_registers(void) {
    uint32_t low = 0, high;
    if (cpuid(1, 0, ECX) & bit_OSXSAVE) __asm__ volatile("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
    return low;
}

const char *first_missing_feature(const char *const *features) {
    uint32_t saved = saved_registers();
    for (; *features; features++) {
        size_t i = 0, count = sizeof known / sizeof *known;
        while (i < count && strcmp(*features, known[i].name)) i++;
        if (i == count || known[i].registers & ~saved) break;
        if (!(cpuid(known[i].leaf, known[i].subleaf, known[i].word) & known[i].mask)) break;
    }
    return *features;
}
#else
const char *first_missing_feature(const char *const *features) {
    while (*features && os_has_arm_feature(*features)) features++;
    return *features;
}
#endif
