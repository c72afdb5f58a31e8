#include "plan/sorting.hpp"

#include "base/error.hpp"

namespace anybatch {
namespace {

/// A key has 32 bits for a position. A value that is no longer shares a word with it.
constexpr int64_t longest_list = int64_t{1} << 31;
int64_t key_words(DType dtype) { return size_of(dtype) > 4 ? 2 : 1; }

std::optional<SortedLists> lists_of(const op::TopK& op, const Type& data) {
  const Size width = data.shape[1];
  if (width > longest_list) {
    throw Error(ErrorKind::unsupported, fmt::format("a GPU takes a TopK of at most 2^31 elements, not {}", width),
                "take the best of each part of the axis first, or use device 'cpu'");
  }
  const int64_t tile = keys_in_tile(data.dtype);
  if (!op.k.is_free() && (op.k <= tile / 2 || (!width.is_free() && width <= tile))) return std::nullopt;
  // With room for twice k, the rest is dropped after few passes over the row.
  return SortedLists{data.shape[0], tends_to_exceed(width, 2 * op.k) ? 2 * op.k : width, key_words(data.dtype)};
}

/// A warp that searches takes a step for every 32 indices, and one for each update that it finds.
std::optional<SortedLists> lists_of(const Type& data, Size updates) {
  constexpr int64_t most_steps = 16;
  const Size spans = ceil_div(element_count(data.shape), searched_span);
  const bool are_few = !tends_to_exceed(updates, 32 * most_steps) && !tends_to_exceed(updates, spans * most_steps);
  if (are_few || updates > longest_list || data.shape[0] > UINT32_MAX) return std::nullopt;
  return SortedLists{1, updates, 1};
}

}  // namespace

int64_t keys_in_tile(DType dtype) { return 4096 / key_words(dtype); }

std::optional<SortedLists> lists_to_sort(const kernel::Ordered& kernel) {
  const std::vector<Type>& types = kernel.operand_types;
  if (const auto* top = std::get_if<op::TopK>(&kernel.op)) return lists_of(*top, types[0]);
  return std::holds_alternative<op::Scatter>(kernel.op) ? lists_of(types[0], types[1].shape[0]) : std::nullopt;
}

bool may_have_crews(const Kernel& kernel) {
  const auto* ordered = std::get_if<kernel::Ordered>(&kernel.work);
  if (ordered == nullptr || std::holds_alternative<op::Recurrence>(ordered->op)) return false;
  const bool sorts = ordered->operands.size() > ordered->operand_types.size();
  return sorts || !std::holds_alternative<op::Scatter>(ordered->op);
}

Plan with_room_to_sort(Plan plan) {
  for (Kernel& kernel : plan.kernels) {
    auto* ordered = std::get_if<kernel::Ordered>(&kernel.work);
    const std::optional<SortedLists> lists = ordered != nullptr ? lists_to_sort(*ordered) : std::nullopt;
    if (!lists) continue;
    ordered->operands.push_back(static_cast<int>(plan.buffers.size()));
    plan.buffers.push_back({Buffer::Role::scratch, DType::u64, lists->count * lists->words_each()});
  }
  return plan;
}

}  // namespace anybatch
