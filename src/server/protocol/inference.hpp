#pragma once

#include <chrono>
#include <cmath>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "base/dtype.hpp"
#include "base/shape.hpp"
#include "server/protocol/limits.hpp"

// A request for inference and its reply, whichever protocol carries them.
namespace anybatch::server {

/// A tensor's type in the protocol. Nothing stands for BYTES, whose elements are strings of any bytes.
using Datatype = std::optional<DType>;

std::string_view datatype_name(Datatype type);

struct NamedTensor {
  std::string name;
  Datatype type;
  Shape shape;
  Tensor values;                     ///< Unless it is BYTES.
  std::vector<std::string> strings;  ///< If it is.
};

struct WantedOutput {
  std::string name;
  int64_t classes = 0;  ///< If not 0, the best so many classes are given in place of the scores.
  bool is_binary = false;
};

struct InferRequest {
  std::string model;
  std::string version;
  std::string id;
  std::vector<NamedTensor> inputs;
  std::vector<WantedOutput> outputs;    ///< None for all.
  bool is_binary = false;               ///< For the outputs that are not named.
  std::chrono::microseconds timeout{};  ///< For the wait in the queue; 0 for the model's own.
};

struct InferReply {
  std::string model;
  std::string version;
  std::string id;
  std::vector<NamedTensor> outputs;
};

/// An input with no data yet. Throws for an unknown type or an impossible shape.
NamedTensor declare_input(std::string name, std::string_view type, Shape shape);
/// Gives it room for `count` elements, once they are known to fit its shape.
void allocate(NamedTensor& input, int64_t count, Lease& lease);
/// Fills it from little-endian bytes, in which each string follows its length.
void fill_from_bytes(NamedTensor& input, std::string_view bytes, Lease& lease);
void append_bytes(std::string& bytes, const NamedTensor& tensor);

Refusal malformed(const NamedTensor& input, std::string_view problem, std::string_view hint = {});
Refusal no_shared_memory();
/// Throws if a list of inputs or outputs has grown too long.
void check_tensor_count(std::size_t count);

/// A number from the request as an element of the input, if it survives that.
template <class T, class Number>
T element_of(const NamedTensor& input, Number number) {
  if constexpr (is_half(dtype_of<T>())) {
    const auto single = element_of<float>(input, number);
    T half{};
    if constexpr (std::is_same_v<T, Float16>) {
      half = to_f16(single);
    } else {
      half = to_bf16(single);
    }
    if (std::isinf(to_float(half)) == std::isinf(single)) return half;
  } else if constexpr (std::is_floating_point_v<T>) {
    if (std::isinf(static_cast<T>(number)) == std::isinf(number)) return static_cast<T>(number);
  } else if constexpr (std::is_same_v<T, bool>) {
    if (number == 0 || number == 1) return number == 1;
  } else if constexpr (std::is_integral_v<Number>) {
    if (std::in_range<T>(number)) return static_cast<T>(number);
  }
  throw malformed(input, fmt::format("{} is no value of {}", number, datatype_name(input.type)));
}

}  // namespace anybatch::server
