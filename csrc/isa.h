// Compiles code once for each instruction set, and runs the version that the library was set to.
#pragma once

#include <cstdint>

#define INLINE inline __attribute__((always_inline))

// The floats in a vector register, and the number of those registers.
template <int kFloats, int kCount>
struct Registers {
  static constexpr int width = kFloats, count = kCount;
};

enum InstructionSet : int64_t { kPortable, kAvx2, kAvx512 };

inline InstructionSet instruction_set = kPortable;

#if defined(__x86_64__)

template <typename Run>
__attribute__((target("avx512f,avx512bw,avx512dq,avx512vl,avx2,fma"), flatten)) auto with_avx512(
    Run run) {
  return run(Registers<16, 32>{});
}

template <typename Run>
__attribute__((target("avx2,fma"), flatten)) auto with_avx2(Run run) {
  return run(Registers<8, 16>{});
}

// Calls run(Registers). All that it calls is inlined, so it must not open a parallel region. GCC
// stops that at an INLINE function, so one that takes a callback must not be marked INLINE.
template <typename Run>
INLINE auto vectorised(Run run) {
  if (instruction_set == kAvx512) return with_avx512(run);
  if (instruction_set == kAvx2) return with_avx2(run);
  return run(Registers<4, 16>{});
}

#else

template <typename Run>
INLINE auto vectorised(Run run) {
  return run(Registers<4, 32>{});  // Arm's NEON.
}

#endif
