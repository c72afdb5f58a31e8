#include <algorithm>
#include <map>

#include "builder/build.hpp"
#include "passes/passes.hpp"
#include "passes/weights.hpp"

namespace anybatch {
namespace {

/// Each part of a joined f16 result must be 16-byte aligned.
constexpr int64_t column_multiple = 8;

/// A 1x1 convolution, perhaps with a bias, whose result has to be stored as it is. One of bytes has scales too.
struct Projection {
  Value conv;
  Value scales;
  Value bias;
  Value end;
  bool feeds_product = false;  ///< Whether it goes straight to a matrix product, and so is stored in 16 bits.
};

bool is_matrix_product(const Value& value) { return is_product(value) && value.as<op::Conv>() == nullptr; }
bool moves_elements(const Value& value) {
  return (value.as<op::View>() != nullptr && !is_reshape(value)) || value.as<op::Gather>() != nullptr;
}

/// Whether a user of `value`, or of a view of it, passes the test.
bool reaches(const Value& value, bool (*test)(const Value&), const ValueMap<std::vector<Value>>& users) {
  return std::ranges::any_of(users.at(value), [&](const Value& user) {
    return test(user) || (user.as<op::View>() != nullptr && reaches(user, test, users));
  });
}

std::optional<Projection> as_projection(const Value& conv, const ValueMap<std::vector<Value>>& users) {
  const auto* op = conv.as<op::Conv>();
  if (op == nullptr) return std::nullopt;
  const bool has_bytes = is_byte(conv.operand(0).dtype());
  if ((!has_bytes && op->arithmetic != Arithmetic::f16 && op->arithmetic != Arithmetic::bf16) ||
      conv.dim(3) % column_multiple != 0 || conv.operand(1).size() != conv.dim(3) * conv.operand(0).dim(3) ||
      !identical(conv.size() / conv.dim(3), conv.operand(0).size() / conv.operand(0).dim(3)) ||
      op->groups * op->stride[0] * op->stride[1] > 1 || is_coded(conv.operand(1))) {
    return std::nullopt;
  }
  Projection projection{conv, {}, full(DType::f32, {conv.dim(3)}, 0), conv};
  const auto is_by_channel = [&](const Value& x) {
    return x.constant() != nullptr && x.size() == conv.dim(3) && x.dim(-1) == conv.dim(3);
  };
  if (has_bytes) {
    const auto only_user = [&](const Value& x) { return users.at(x).size() == 1 ? users.at(x).front() : x; };
    const Value sums = only_user(conv).is(ScalarOp::cast) ? only_user(conv) : conv;
    const Value scaled = only_user(sums);
    if (!scaled.is(ScalarOp::fma) || !is_by_channel(scaled.operand(1)) || !is_by_channel(scaled.operand(2)))
      return std::nullopt;
    projection = {conv, reshape(scaled.operand(1), {conv.dim(3)}), reshape(scaled.operand(2), {conv.dim(3)}), scaled};
  }
  for (Value value = projection.end; users.at(value).size() == 1;) {
    const Value user = users.at(value).front();
    if (user.is(ScalarOp::add) && projection.end == conv && without_reshapes(value) == conv &&
        identical(value.dim(-1), conv.dim(3))) {
      const Value& bias = user.operand(user.operand(0) == value ? 1 : 0);
      if (!is_by_channel(bias)) break;
      projection = {conv, {}, reshape(bias, {conv.dim(3)}), user};
    } else if (user.as<op::View>() == nullptr) {
      break;
    }
    value = user;
  }
  projection.feeds_product = reaches(projection.end, is_matrix_product, users);
  // As a rotary embedding does, which no epilogue can take.
  const bool is_rearranged = reaches(projection.end, moves_elements, users);
  return projection.feeds_product || is_rearranged ? std::optional(projection) : std::nullopt;
}

Value joined(const std::vector<Projection>& siblings, const Value& image) {
  std::vector<Value> weights;
  std::vector<Value> scales;
  std::vector<Value> biases;
  for (const Projection& sibling : siblings) {
    weights.push_back(sibling.conv.operand(1));
    scales.push_back(sibling.scales);
    biases.push_back(sibling.bias);
  }
  const Value sums = apply(siblings.front().conv.op(), {image, concat(weights, 0)});
  if (!scales.front()) return sums + concat(biases, 0);
  sums.label({}, siblings.front().conv.origin());
  return map(ScalarOp::fma, {cast(sums, DType::f32), concat(scales, 0), concat(biases, 0)});
}

}  // namespace

Graph with_siblings_joined(const Graph& graph) {
  const ValueMap<std::vector<Value>> users = users_of(graph);
  std::map<std::pair<std::uint64_t, std::string>, std::vector<Projection>> families;  // By their input.
  ValueMap<const std::vector<Projection>*> family_of;                                 // For each projection's end.
  for (const Value& value : topological_order(graph)) {
    const std::optional<Projection> projection = as_projection(value, users);
    if (!projection) continue;
    std::vector<Projection>& family =
        families[{without_reshapes(value.operand(0)).serial(), to_string(value.operand(0).shape())}];
    family.push_back(*projection);
    family_of[projection->end] = &family;
  }

  ValueMap<Value> images;   // The new input of each old convolution.
  ValueMap<Value> results;  // Of each family, by its first convolution.
  return rewrite(graph, [&](const Value& old, std::vector<Value> operands) {
    if (old.as<op::Conv>() != nullptr) images[old] = operands[0];
    const auto found = family_of.find(old);
    if (found == family_of.end() || found->second->size() == 1 ||
        std::ranges::none_of(*found->second, &Projection::feeds_product))
      return apply(old.op(), std::move(operands));
    const std::vector<Projection>& family = *found->second;
    Value& result = results[family.front().conv];
    if (!result) result = joined(family, images.at(family.front().conv));
    int64_t first = 0;
    auto sibling = family.begin();
    for (; sibling->end != old; ++sibling) first += sibling->conv.dim(3);
    return reshape(slice(result, 3, first, sibling->conv.dim(3)), old.shape());
  });
}

}  // namespace anybatch
