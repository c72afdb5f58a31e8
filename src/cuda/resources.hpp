#pragma once

#include <map>

#include "cuda/driver/compiler.hpp"
#include "cuda/driver/store.hpp"
#include "cuda/execute/tensor_pool.hpp"
#include "cuda/execute/workspace.hpp"
#include "cuda/switches.hpp"

namespace anybatch::cuda {

/// What all plans of one engine share on a GPU: compiled kernels, weights and workspaces. Thread-safe.
class Resources {
 public:
  Resources(int ordinal, BackendSettings settings);

  const Switches switches = Switches::from_environment();
  const Device device;
  const BackendSettings settings;
  const Compiler compiler{device.real_architecture(), device.driver_version() / 1000, switches.debug,
                          device.gpu().architecture};
  Store store;
  WorkspacePool workspaces{device};
  const std::shared_ptr<TensorPool> tensors = std::make_shared<TensorPool>(device);

  const Gpu& gpu() const { return device.gpu(); }

  /// Compiles, in parallel, the variants that are not in the store yet.
  void compile(const std::vector<const Variant*>& variants, const Listener& listener);
  /// Loads the variant, compiling it if need be. `for_good` puts its code in the engine file too.
  Function function_of(const Variant& variant, bool for_good);
  /// Tensors with equal contents share one allocation, for as long as a plan holds it.
  std::shared_ptr<const DeviceMemory> upload(const Tensor& tensor);

 private:
  std::mutex mutex_;
  std::map<std::string, Function> functions_;
  std::map<std::pair<std::uint64_t, std::size_t>, std::weak_ptr<const DeviceMemory>> uploads_;
};

}  // namespace anybatch::cuda
