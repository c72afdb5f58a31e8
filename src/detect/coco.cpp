#include "detect/coco.hpp"

namespace anybatch {

int coco_category(int class_index) {
  int category = class_index + 1;
  for (const int unused : {12, 26, 29, 30, 45, 66, 68, 69, 71, 83}) category += category >= unused ? 1 : 0;
  return category;
}

std::string coco_counts(const Mask& mask) {
  std::string text;
  for (std::size_t i = 0; i < mask.runs.size(); ++i) {
    // From the fourth on, a run is told by its difference from the last of its kind: signed, five bits to a character.
    std::int64_t rest = std::int64_t{mask.runs[i]} - (i > 2 ? mask.runs[i - 2] : 0);
    for (; rest < -16 || rest >= 16; rest >>= 5) text += static_cast<char>('0' + 32 + (rest & 31));
    text += static_cast<char>('0' + (rest & 31));
  }
  return text;
}

}  // namespace anybatch
