#include "common.h"

// Raise this, and ABI_VERSION in megatron_rl/ops/native.py, whenever a signature changes.
EXPORT int64_t abi_version() { return 1; }
