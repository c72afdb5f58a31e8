#include "interpreter/nms.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <tuple>

namespace anybatch {
namespace {

struct Candidate {
  float score;
  std::int32_t position;

  bool operator<(const Candidate& other) const {
    return std::tie(other.score, position) < std::tie(score, other.position);
  }
};

struct Box {
  float left, top, right, bottom;
};

Box in_order(std::span<const float> corners) {
  return {std::min(corners[0], corners[2]), std::min(corners[1], corners[3]), std::max(corners[0], corners[2]),
          std::max(corners[1], corners[3])};
}

/// Without branches, so that a loop of these is vectorised.
bool suppresses(const op::Nms& op, const Box& a, const Box& b) {
  const float width = std::min(a.right, b.right) - std::max(a.left, b.left);
  const float height = std::min(a.bottom, b.bottom) - std::max(a.top, b.top);
  const auto area = [&](const Box& box) {
    return (box.right - box.left + op.area_margin) * (box.bottom - box.top + op.area_margin);
  };
  const float both = (width + op.overlap_margin) * (height + op.overlap_margin);
  const float either = area(a) + area(b) - both;
  const bool meet = (width >= 0) & (height >= 0) & (both > 0) & (either > 0);
  return (meet & (both / either > op.most_overlap)) | (!meet & (0 > op.most_overlap));
}

/// Some boxes that have survived so far, in blocks that a candidate is compared with at once.
class Rivals {
 public:
  void add(const Box& box) {
    hull_ = {std::min(hull_.left, box.left), std::min(hull_.top, box.top), std::max(hull_.right, box.right),
             std::max(hull_.bottom, box.bottom)};
    const std::size_t place = count_++ % block_size;
    if (place == 0) blocks_.emplace_back();
    Block& block = blocks_.back();
    // The box also fills the rest of the block, so that the comparison needs no tail loop.
    for (std::size_t i = place; i < block_size; ++i) {
      std::tie(block.left[i], block.top[i], block.right[i], block.bottom[i]) =
          std::tie(box.left, box.top, box.right, box.bottom);
    }
  }

  bool suppress(const op::Nms& op, const Box& box) const {
    const bool is_apart =
        box.left > hull_.right || box.right < hull_.left || box.top > hull_.bottom || box.bottom < hull_.top;
    if (is_apart && op.most_overlap >= 0) return false;
    return std::ranges::any_of(blocks_, [&](const Block& block) {
      int found = 0;
#pragma GCC unroll 1
      for (std::size_t i = 0; i < block_size; ++i) {
        found |= static_cast<int>(suppresses(op, {block.left[i], block.top[i], block.right[i], block.bottom[i]}, box));
      }
      return found != 0;
    });
  }

 private:
  static constexpr std::size_t block_size = 16;
  struct Block {
    std::array<float, block_size> left, top, right, bottom;
  };

  std::vector<Block> blocks_;
  std::size_t count_ = 0;
  Box hull_{INFINITY, INFINITY, -INFINITY, -INFINITY};
};

/// Vertical strips of equal width, by which survivors are kept apart, so that a candidate passes over most of them.
/// That matters most where an exporter has moved each class's boxes aside, to suppress all classes at once.
class Strips {
 public:
  Strips(std::span<const float> boxes, int64_t candidates) : count_(std::clamp<int64_t>(candidates / 256, 1, 128)) {
    for (std::size_t i = 0; count_ > 1 && i < boxes.size(); i += 4) {
      first_ = std::min(first_, boxes[i]);
      last_ = std::max(last_, boxes[i]);
    }
  }

  int64_t count() const { return count_; }
  int64_t of(const Box& box) const {
    const float place = (box.left - first_) / (last_ - first_) * static_cast<float>(count_);
    return place >= 1 ? static_cast<int64_t>(std::min(place, static_cast<float>(count_ - 1))) : 0;
  }

 private:
  int64_t count_;
  float first_ = INFINITY;
  float last_ = -INFINITY;
};

}  // namespace

std::vector<int64_t> nms_survivors(const op::Nms& op, std::span<const float> boxes, std::span<const float> scores,
                                   std::span<const float> ceilings) {
  if (scores.empty()) return {};
  const int64_t classes = std::ssize(scores) / std::ssize(ceilings);
  const bool shares_boxes = boxes.size() == 4 * ceilings.size();
  std::vector<Candidate> candidates;
  for (int64_t box = 0; box < std::ssize(ceilings); ++box) {
    if (ceilings[box] < op.least_score) continue;
    for (int64_t label = 0, position = box * classes; label < classes; ++label, ++position) {
      if (scores[position] >= op.least_score && label != op.background)
        candidates.push_back({scores[position], static_cast<std::int32_t>(position)});
    }
  }

  const auto end = op.most_candidates > 0 && op.most_candidates < std::ssize(candidates)
                       ? candidates.begin() + op.most_candidates
                       : candidates.end();
  std::vector<int64_t> survivors;
  std::vector<int64_t> seen(classes, 0);
  const int64_t contests = op.across_classes ? 1 : classes;
  const Strips strips(boxes, std::min<int64_t>(end - candidates.begin(), op.limit) / contests);
  std::vector<Rivals> rivals(contests * strips.count());
  for (auto next = candidates.begin(), sorted_end = next; next != end && std::ssize(survivors) < op.limit; ++next) {
    if (next == sorted_end) {  // Sorts in growing chunks, since the limit is usually reached early.
      sorted_end += std::min<int64_t>(end - next, 3 * (next - candidates.begin()) + 2 * op.limit);
      std::nth_element(next, sorted_end, candidates.end());
      std::sort(next, sorted_end);
    }
    const int64_t label = next->position % classes;
    if (op.most_of_a_class > 0 && ++seen[label] > op.most_of_a_class) continue;
    const Box box = in_order(boxes.subspan(4 * (shares_boxes ? next->position / classes : next->position), 4));
    const std::span better = std::span(rivals).subspan(label % contests * strips.count(), strips.count());
    if (std::ranges::any_of(better, [&](const Rivals& strip) { return strip.suppress(op, box); })) continue;
    better[strips.of(box)].add(box);
    survivors.push_back(next->position);
  }
  return survivors;
}

}  // namespace anybatch
