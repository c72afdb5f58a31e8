#include "cuda/generate/typical_gpu.hpp"

#include <fmt/format.h>

#include <set>

#include "base/error.hpp"

namespace anybatch::cuda {
namespace {

constexpr auto cards = std::to_array<Card>({
    {"v100", 70, 80, 96},
    {"xavier-nx", 72, 6, 96, true},
    {"t4", 75, 40, 64},
    {"rtx-2080", 75, 46, 64},
    {"a100", 80, 108, 164},
    {"rtx-3090", 86, 82, 100},
    {"orin", 87, 16, 164, true},
    {"rtx-4090", 89, 128, 100},
    {"h100", 90, 132, 228},
    {"b200", 100, 148, 228},
    {"b300", 103, 160, 228},
    {"thor", 110, 20, 228, true},
    {"rtx-5090", 120, 170, 100},
    {"gb10", 121, 48, 100, true},
});

}  // namespace

std::span<const Card> known_cards() { return cards; }

const Card& card_named(std::string_view name) {
  std::vector<std::string_view> known;
  for (const Card& card : cards) {
    if (card.name == name) return card;
    known.push_back(card.name);
  }
  throw Error(ErrorKind::bad_option, fmt::format("'{}' is no card that anybatch can imitate", name),
              fmt::format("set ANYBATCH_CUDA_CARD to one of {}", fmt::join(known, ", ")));
}

Gpu typical_gpu(int architecture) {
  std::set<int> known;
  for (const Card& card : cards) {
    if (card.architecture == architecture) return card.gpu();
    known.insert(card.architecture);
  }
  throw Error(ErrorKind::bad_option, fmt::format("sm_{} is no architecture that anybatch knows", architecture),
              fmt::format("it knows sm_{}", fmt::join(known, ", sm_")));
}

}  // namespace anybatch::cuda
