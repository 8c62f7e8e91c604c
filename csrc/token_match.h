// What the C++ and CUDA token match share. megatron_rl/ops/token_match.py is the reference.
#pragma once

#include <cstdint>

// Sample i is tokens[offsets[i]] up to tokens[offsets[i + 1]]: its prompt, then its response.
template <typename T>
struct Ragged {
  const T* tokens;
  const int64_t *offsets, *prompt_lengths;
};

enum Column { kPromptsEqual, kMatches, kDenominator, kFirstDivergence, kColumns };
