#include "cuda/resources.hpp"

#include <atomic>
#include <thread>

#include "base/error.hpp"
#include "base/hash.hpp"
#include "base/system/threads.hpp"

namespace anybatch::cuda {
namespace {

KernelCache usable_entries(const BackendSettings& settings) {
  KernelCache entries = settings.cache;
  std::erase_if(entries,
                [&](const auto& entry) { return !settings.runs_cached_code && !entry.first.ends_with(timing_suffix); });
  return entries;
}

}  // namespace

Resources::Resources(int ordinal, BackendSettings settings)
    : device(ordinal, switches.card),
      settings(std::move(settings)),
      store(usable_entries(this->settings), Store::usual_folder()) {}

void Resources::compile(const std::vector<const Variant*>& variants, const Listener& listener) {
  std::map<std::string, const Variant*> by_key;
  for (const Variant* variant : variants) by_key.emplace(compiler.key_of(variant->source), variant);
  std::erase_if(by_key, [&](const auto& entry) { return store.find(entry.first).has_value(); });
  const std::vector<std::pair<std::string, const Variant*>> missing(by_key.begin(), by_key.end());
  if (missing.empty()) return;

  const std::thread::id caller = std::this_thread::get_id();
  std::atomic<int64_t> done = 0;
  with_threads(settings.threads, [&] {
    parallel_for(std::ssize(missing), [&](int64_t i) {
      if (std::this_thread::get_id() == caller) listener.progress("compiling kernels", done, std::ssize(missing));
      store.put(missing[i].first, compiler.compile(missing[i].second->source).cubin);
      ++done;
    });
  });
  listener.progress("compiling kernels", done, done);
}

Function Resources::function_of(const Variant& variant, bool for_good) {
  const std::string key = compiler.key_of(variant.source);
  const std::lock_guard lock(mutex_);
  if (!functions_.contains(key)) {
    try {
      if (const auto stored = store.find(key)) functions_.emplace(key, Function(device, *stored, variant.shared_bytes));
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): built for a newer driver, so compiled again below.
    }
  }
  if (!functions_.contains(key)) {
    const std::string cubin = compiler.compile(variant.source).cubin;
    store.put(key, cubin);
    functions_.emplace(key, Function(device, cubin, variant.shared_bytes));
  }
  if (for_good) store.keep(key);
  return functions_.at(key);
}

std::shared_ptr<const DeviceMemory> Resources::upload(const Tensor& tensor) {
  if (tensor.size() == 0) return std::make_shared<const DeviceMemory>();
  const std::pair key(hash_of(tensor.bytes()), tensor.bytes().size());
  const std::lock_guard lock(mutex_);
  std::shared_ptr<const DeviceMemory> memory = uploads_[key].lock();
  if (!memory) uploads_[key] = memory = std::make_shared<const DeviceMemory>(device, tensor.bytes());
  return memory;
}

}  // namespace anybatch::cuda
