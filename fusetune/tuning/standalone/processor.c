// What this processor can run, and how many threads this process may use.
#include <sched.h>

#if __x86_64__
#include <cpuid.h>

// A name of devices/target.py needs all its rows. Each has bits of one of CPUID's registers, and of
// XCR0, which says what registers the system saves.
static const struct { const char* name; unsigned leaf, subleaf, index, bits, saved; } FEATURES[] = {
#define SSE4(name) {name, 1, 0, 2, bit_SSE3 | bit_SSSE3 | bit_SSE4_1 | bit_SSE4_2 | bit_POPCNT}
#define AVX2(name) SSE4(name), {name, 1, 0, 2, bit_OSXSAVE | bit_AVX | bit_FMA | bit_F16C | bit_MOVBE, 0x06}, \
  {name, 7, 0, 1, bit_AVX2 | bit_BMI | bit_BMI2}, {name, 0x80000001, 0, 2, 1 << 5 /* LZCNT */}
  SSE4("sse4"),
  AVX2("avx2"),
  AVX2("avx512"),
  {"avx512", 7, 0, 1, bit_AVX512F | bit_AVX512BW | bit_AVX512CD | bit_AVX512DQ | bit_AVX512VL, 0xe6},
  {"avx512_vnni", 7, 0, 2, 1 << 11},
  {"avx512_bf16", 7, 1, 0, 1 << 5},
  {"avx_vnni", 7, 1, 0, 1 << 4},
};

static int has_feature(const char* name) {
  int is_known = 0;
  for (size_t i = 0; i < sizeof FEATURES / sizeof *FEATURES; ++i) {
    if (strcmp(FEATURES[i].name, name)) continue;
    unsigned r[4], saved = 0;
    if (!__get_cpuid_count(FEATURES[i].leaf, FEATURES[i].subleaf, r, r + 1, r + 2, r + 3)) return 0;
    if (~r[FEATURES[i].index] & FEATURES[i].bits) return 0;
    if (FEATURES[i].saved) __asm__ volatile("xgetbv" : "=a"(saved) : "c"(0) : "edx");  // OSXSAVE allows it
    if (~saved & FEATURES[i].saved) return 0;
    is_known = 1;
  }
  return is_known;
}

static void relax(void) { __asm__ volatile("pause"); }
#else
#include <sys/auxv.h>

static int has_feature(const char* name) {
  const unsigned long bit = !strcmp(name, "neon") ? 1 << 1 : !strcmp(name, "dotprod") ? 1 << 20 : 0;
  return (getauxval(AT_HWCAP) & bit) != 0;
}

static void relax(void) { __asm__ volatile("isb"); }
#endif

// Returns the first thing that a build needs and this processor lacks, or null.
static const char* lacking(const Build* build) {
  const char* const* need = build->needs;
  while (*need && has_feature(*need)) ++need;
  return *need;
}

// Caps a number of threads at the processors that this thread may use, and at a container's quota.
static int usable_threads(int wanted) {
  cpu_set_t allowed;
  if (!sched_getaffinity(0, sizeof allowed, &allowed) && CPU_COUNT(&allowed) < wanted) wanted = CPU_COUNT(&allowed);
  FILE* file = wanted > 1 ? fopen("/sys/fs/cgroup/cpu.max", "re") : NULL;
  if (!file) return wanted;
  long quota, period;
  if (fscanf(file, "%ld %ld", &quota, &period) == 2 && quota > 0 && quota < wanted * period)
    wanted = (quota + period - 1) / period;
  fclose(file);
  return wanted;
}
