#pragma once

#include <cstdint>
#include <exception>
#include <string>
#include <string_view>

namespace anybatch {

enum class ErrorKind : std::uint8_t {
  bad_option,     ///< An option has a value that means nothing, or options contradict each other.
  bad_input,      ///< The data given to a run or a calibration does not fit the model.
  bad_model,      ///< The model breaks ONNX's rules.
  bad_file,       ///< A file is missing, damaged or cannot be written.
  unsupported,    ///< The model is valid, but needs something that anybatch lacks.
  device,         ///< The GPU, its driver or its compiler is missing or has failed.
  out_of_memory,  ///< The work does not fit in the memory that is allowed or free.
  internal,       ///< A defect of anybatch.
};

/// Every refusal: what was found and where, in the user's own names, and what to do next.
class Error : public std::exception {
 public:
  Error(ErrorKind kind, std::string message, std::string hint = {});

  ErrorKind kind() const { return kind_; }
  const std::string& message() const { return message_; }
  const std::string& hint() const { return hint_; }
  /// The message, then the hint on a line of its own.
  const char* what() const noexcept override { return text_.c_str(); }

  /// The same error with `place` (such as "input 'images'") put before its message.
  Error within(std::string_view place) const;

 private:
  ErrorKind kind_;
  std::string message_;
  std::string hint_;
  std::string text_;
};

}  // namespace anybatch
