#pragma once

#include <string>
#include <utility>

#include "base/error.hpp"

namespace anybatch::onnx {

/// The model breaks ONNX's rules.
template <class... Args>
Error invalid(fmt::format_string<Args...> text, Args&&... args) {
  return {ErrorKind::bad_model, fmt::format(text, std::forward<Args>(args)...)};
}

/// The model is valid, but needs something that is not implemented.
template <class... Args>
Error unsupported(fmt::format_string<Args...> text, Args&&... args) {
  return {ErrorKind::unsupported, fmt::format(text, std::forward<Args>(args)...)};
}

inline void require(bool holds, std::string_view rule) {
  if (!holds) throw Error(ErrorKind::bad_model, std::string(rule));
}

}  // namespace anybatch::onnx
