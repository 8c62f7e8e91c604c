#include "abi.h"

EXPORT int64_t abi_version() { return kAbiVersion; }
