#include "abi.h"
#include "isa.h"

EXPORT int64_t abi_version() { return kAbiVersion; }

// The caller answers for the processor having it.
EXPORT void use_instruction_set(int64_t chosen) {
  instruction_set = static_cast<InstructionSet>(chosen);
}

EXPORT int64_t has_wide_vectors() { return instruction_set != kPortable; }

EXPORT int64_t is_intel() {
#if defined(__x86_64__)
  return __builtin_cpu_is("intel") != 0;
#else
  return 0;
#endif
}
