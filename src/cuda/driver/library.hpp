#pragma once

#include <dlfcn.h>

#include <string>

#include "base/error.hpp"

namespace anybatch::cuda {

/// A function of a library that is opened at run time, so that one build serves machines with and without a GPU. A
/// missing symbol is an error only when called, since an older driver lacks those that only newer GPUs need.
template <class Signature>
class Entry;

template <class Result, class... Parameters>
class Entry<Result(Parameters...)> {
 public:
  Entry(void* library, const char* name)
      : name_(name), function_(reinterpret_cast<Result (*)(Parameters...)>(dlsym(library, name))) {}

  const char* name() const { return name_; }

  Result operator()(Parameters... arguments) const {
    if (function_ != nullptr) return function_(arguments...);
    throw Error(ErrorKind::device, fmt::format("the installed CUDA libraries are too old: they lack {}", name_),
                "update the NVIDIA driver");
  }

 private:
  const char* name_;
  Result (*function_)(Parameters...);
};

}  // namespace anybatch::cuda
