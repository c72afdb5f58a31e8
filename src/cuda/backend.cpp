#include "cuda/backend.hpp"

namespace anybatch::cuda {

std::unique_ptr<Backend> make_backend(int /*ordinal*/, BackendSettings /*settings*/) {
  throw Error(ErrorKind::device, "this build has no CUDA back end", "use device 'cpu'");
}

}  // namespace anybatch::cuda
