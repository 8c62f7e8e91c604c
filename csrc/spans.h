// A batch's runs of new tokens. megatron_rl/ops/pages.py describes them.
#pragma once

#include <utility>
#include <vector>

#include "attention.h"

struct Span {
  int32_t slot, shared, cached, first, count, siblings;
};

// Each block of rows, as its span and its first row there. A token has `queries` rows.
inline std::vector<std::pair<const Span*, int64_t>> row_blocks(const Span* spans, int64_t count,
                                                               int64_t queries) {
  std::vector<std::pair<const Span*, int64_t>> blocks;
  for (const Span* span = spans; span < spans + count; ++span) {
    for (int64_t row = 0; row < span->count * queries; row += kBlockRows) {
      blocks.emplace_back(span, row);
    }
  }
  return blocks;
}
