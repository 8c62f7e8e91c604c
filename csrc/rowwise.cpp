// RMSNorm, SwiGLU and RoPE, each in one pass and with one rounding.
// megatron_rl/ops/rowwise.py has the references.
#include "common.h"

namespace {

template <typename T>
INLINE float inverse_rms(const T* x, int64_t width, float epsilon) {
  float squares = 0;
#pragma omp simd reduction(+ : squares)
  for (int64_t i = 0; i < width; ++i) squares += widen(x[i]) * widen(x[i]);
  return 1 / std::sqrt(squares / width + epsilon);
}

template <typename T>
INLINE void norm_row(const T* x, const T* weight, T* out, int64_t width, float epsilon,
                     float offset) {
  const float scale = inverse_rms(x, width, epsilon);
#pragma omp simd
  for (int64_t i = 0; i < width; ++i) {
    store(out + i, widen(x[i]) * scale * (offset + widen(weight[i])));
  }
}

template <typename T>
INLINE void norm_row_backward(const T* x, const T* weight, const T* d_out, T* d_x,
                              float* d_weight, int64_t width, float epsilon, float offset) {
  const float scale = inverse_rms(x, width, epsilon);
  float along = 0;
#pragma omp simd reduction(+ : along)
  for (int64_t i = 0; i < width; ++i) {
    along += widen(d_out[i]) * (offset + widen(weight[i])) * widen(x[i]);
  }
  along *= scale / width;
#pragma omp simd
  for (int64_t i = 0; i < width; ++i) {
    const float normed = widen(x[i]) * scale;
    store(d_x + i, scale * (widen(d_out[i]) * (offset + widen(weight[i])) - normed * along));
    d_weight[i] += widen(d_out[i]) * normed;
  }
}

// The gate opens by the sigmoid of this. With 3 cubes, it is the gate times its slope.
template <bool kGelu>
INLINE float bent(float gate, float cubes) {
  constexpr float kSlope = 1.5957691216f, kCube = 0.044715f;  // The first is sqrt(8 / pi).
  return kGelu ? gate * kSlope * (1 + cubes * kCube * gate * gate) : gate;
}

template <bool kGelu, typename T>
INLINE void swiglu_row(const T* x, T* out, int64_t width) {
#pragma omp simd
  for (int64_t i = 0; i < width; ++i) {
    store(out + i, widen(x[i]) * sigmoid(bent<kGelu>(widen(x[i]), 1)) * widen(x[width + i]));
  }
}

template <bool kGelu, typename T>
INLINE void swiglu_row_backward(const T* x, const T* d_out, T* d_x, int64_t width) {
#pragma omp simd
  for (int64_t i = 0; i < width; ++i) {
    const float gate = widen(x[i]), open = sigmoid(bent<kGelu>(gate, 1));
    const float d = widen(d_out[i]) * open;
    store(d_x + i, d * widen(x[width + i]) * (1 + bent<kGelu>(gate, 3) * (1 - open)));
    store(d_x + width + i, d * gate);
  }
}

template <typename T>
INLINE void rotate_token(const T* x, const float* cos, const float* sin, T* out, int64_t heads,
                         int64_t head_stride, int64_t half) {
  for (int64_t h = 0; h < heads; ++h, x += head_stride, out += 2 * half) {
#pragma omp simd
    for (int64_t i = 0; i < half; ++i) {
      const float first = widen(x[i]), second = widen(x[half + i]);
      store(out + i, first * cos[i] - second * sin[i]);
      store(out + half + i, second * cos[i] + first * sin[i]);
    }
  }
}

}  // namespace

// x, out: [rows, width]. It multiplies by offset + weight.
EXPORT void rms_norm(void* x, void* weight, void* out, int64_t rows, int64_t width, double epsilon,
                     double offset, int64_t is_bfloat16, int64_t threads) {
  for_rows(rows, width, is_bfloat16, threads, [&](auto t, int64_t row) {
    const int64_t at = row * width;
    norm_row(as(x, t) + at, as(weight, t), as(out, t) + at, width, epsilon, offset);
  });
}
REPLAYABLE(rms_norm)

// d_weights: zeros, [chunks of 64 rows, width], which the caller sums.
EXPORT void rms_norm_backward(void* x, void* weight, void* d_out, void* d_x, float* d_weights,
                              int64_t rows, int64_t width, double epsilon, double offset,
                              int64_t is_bfloat16, int64_t threads) {
  for_row_chunks(rows, is_bfloat16, threads, [&](auto t, int64_t first, int64_t end) {
    for (int64_t at = first * width; at < end * width; at += width) {
      norm_row_backward(as(x, t) + at, as(weight, t), as(d_out, t) + at, as(d_x, t) + at,
                        d_weights + first / kRowsInChunk * width, width, epsilon, offset);
    }
  });
}

// x: [rows, 2 * width], the gate and then the value. out: [rows, width].
EXPORT void swiglu(void* x, void* out, int64_t rows, int64_t width, int64_t is_gelu,
                   int64_t is_bfloat16, int64_t threads) {
  for_rows(rows, 2 * width, is_bfloat16, threads, [&](auto t, int64_t row) {
    const auto from = as(x, t) + 2 * row * width, to = as(out, t) + row * width;
    is_gelu ? swiglu_row<true>(from, to, width) : swiglu_row<false>(from, to, width);
  });
}
REPLAYABLE(swiglu)

EXPORT void swiglu_backward(void* x, void* d_out, void* d_x, int64_t rows, int64_t width,
                            int64_t is_gelu, int64_t is_bfloat16, int64_t threads) {
  for_row_chunks(rows, is_bfloat16, threads, [&](auto t, int64_t first, int64_t end) {
    for (int64_t at = first * width; at < end * width; at += width) {
      const auto from = as(x, t) + 2 * at, given = as(d_out, t) + at, to = as(d_x, t) + 2 * at;
      is_gelu ? swiglu_row_backward<true>(from, given, to, width)
              : swiglu_row_backward<false>(from, given, to, width);
    }
  });
}

// x, strided, and out, contiguous: [tokens, heads, 2 * half]. cos, sin: [tokens, half].
EXPORT void rotate(void* x, const float* cos, const float* sin, void* out, int64_t tokens,
                   int64_t heads, int64_t half, int64_t token_stride, int64_t head_stride,
                   int64_t is_bfloat16, int64_t threads) {
  for_rows(tokens, heads * 2 * half, is_bfloat16, threads, [&](auto t, int64_t i) {
    rotate_token(as(x, t) + i * token_stride, cos + i * half, sin + i * half,
                 as(out, t) + i * heads * 2 * half, heads, head_stride, half);
  });
}
REPLAYABLE(rotate)
