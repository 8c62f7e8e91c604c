#pragma once

#include <cstdint>

#define EXPORT extern "C" __attribute__((visibility("default")))

// Raise this, and ABI_VERSION in megatron_rl/ops/native.py, whenever a signature changes.
constexpr int64_t kAbiVersion = 10;
