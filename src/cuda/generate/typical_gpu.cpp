#include "cuda/generate/typical_gpu.hpp"

#include "base/error.hpp"

namespace anybatch::cuda {
namespace {

struct Card {
  int architecture;
  int sm_count;
  int shared_kilobytes_per_sm;
};

constexpr auto cards = std::to_array<Card>({
    {70, 80, 96},     // V100
    {72, 6, 96},      // Xavier NX
    {75, 40, 64},     // T4
    {80, 108, 164},   // A100
    {86, 82, 100},    // RTX 3090
    {87, 16, 164},    // AGX Orin
    {89, 128, 100},   // RTX 4090
    {90, 132, 228},   // H100
    {100, 148, 228},  // B200
    {103, 160, 228},  // B300
    {110, 20, 228},   // Thor
    {120, 170, 100},  // RTX 5090
    {121, 48, 100},   // GB10
});

}  // namespace

Gpu typical_gpu(int architecture) {
  std::string known;
  for (const Card& card : cards) {
    if (card.architecture == architecture)
      return {architecture, card.sm_count, card.shared_kilobytes_per_sm * int64_t{1024}, best_tier(architecture)};
    known += fmt::format("{}sm_{}", known.empty() ? "" : ", ", card.architecture);
  }
  throw Error(ErrorKind::bad_option, fmt::format("sm_{} is no architecture that anybatch knows", architecture),
              "it knows " + known);
}

}  // namespace anybatch::cuda
