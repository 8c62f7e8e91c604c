// Runs the token match on buffers of the exact size, for the sanitizers to watch.
// The argument lengthens the last sample past its buffer, to show that they do.
#include <cstdint>
#include <cstdlib>
#include <random>
#include <vector>

extern "C" void token_match(void*, const int64_t*, const int64_t*, void*, const int64_t*,
                            const int64_t*, int64_t*, int64_t, int64_t, int64_t);

template <typename T>
struct Batch {
  std::vector<int64_t> offsets, prompts;
  std::vector<T> tokens;

  Batch(std::mt19937& random, int samples, int longest) : offsets(samples + 1), prompts(samples) {
    offsets[0] = random() % 4;
    for (int i = 0; i < samples; ++i) {
      const int length = random() % (longest + 1);
      prompts[i] = random() % 2 ? 0 : random() % (length + 1);
      offsets[i + 1] = offsets[i] + length;
    }
    tokens = std::vector<T>(offsets[samples]);
    for (T& token : tokens) token = random() % 500 == 0;
  }
};

template <typename T>
void run(int overrun) {
  std::mt19937 random(0);
  for (const int longest : {0, 3, 40, 2100, 70000}) {
    for (int samples = 0; samples < 12; ++samples) {
      Batch<T> a(random, samples, longest), b(random, samples, longest);
      a.offsets[samples] += overrun;
      std::vector<int64_t> out(4 * samples);
      for (Batch<T>* other : {&a, &b}) {
        if (overrun && a.tokens.empty()) continue;
        token_match(a.tokens.data(), a.offsets.data(), a.prompts.data(), other->tokens.data(),
                    other->offsets.data(), other->prompts.data(), out.data(), samples, sizeof(T), 2);
      }
    }
  }
}

int main(int, char** arguments) {
  run<int32_t>(std::atoi(arguments[1]));
  run<int64_t>(std::atoi(arguments[1]));
}
