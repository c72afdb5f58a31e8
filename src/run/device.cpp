#include "run/device.hpp"

#include <charconv>
#include <cstdlib>

#include "base/error.hpp"
#include "cpu/backend.hpp"
#include "cuda/backend.hpp"

namespace anybatch::engine {
namespace {

int cuda_ordinal(const std::string& device) {
  constexpr std::string_view prefix = "cuda:";
  if (device == "cuda") return 0;
  if (device.starts_with(prefix)) {
    int ordinal = 0;
    const char* end = device.data() + device.size();
    const auto [stop, failure] = std::from_chars(device.data() + prefix.size(), end, ordinal);
    if (failure == std::errc() && stop == end && ordinal >= 0) return ordinal;
  }
  throw Error(ErrorKind::bad_option, fmt::format("option device: cannot read '{}'", device),
              "it takes auto|cpu|cuda|cuda:N");
}

}  // namespace

std::unique_ptr<Backend> open_device(const std::string& device, const BackendSettings& settings,
                                     const Listener& listener) {
  if (device == "cpu" && std::getenv("ANYBATCH_GPU_PASSES") != nullptr)
    return cpu::make_backend(settings, cpu::within_reach(cuda::target_for(cuda::Tier::wgmma)));
  if (device == "cpu") return cpu::make_backend(settings);
  if (device != "auto") return cuda::make_backend(cuda_ordinal(device), settings);
  std::unique_ptr<Backend> backend;
  std::string reason;
  try {
    backend = cuda::make_backend(0, settings);
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::device) throw;
    backend = cpu::make_backend(settings);
    reason = ", because " + error.message();
  }
  try {
    if (!settings.runs_cached_code || settings.cache.empty()) backend->require_compiler();
  } catch (const Error& error) {
    listener.warning(
        fmt::format("using the CPU and not {}, because {}; {}", backend->device_name(), error.message(), error.hint()));
    return cpu::make_backend(settings);
  }
  listener.note(fmt::format("using {}{}", backend->device_name(), reason));
  return backend;
}

onnx::Counting counting_for(bool is_gpu) {
  const char* given = std::getenv("ANYBATCH_COUNTING");
  if (given == nullptr) return is_gpu ? onnx::Counting::on_device : onnx::Counting::where_cheaper;
  const std::string_view chosen = given;
  if (chosen == "host" || chosen == "device")
    return chosen == "host" ? onnx::Counting::on_host : onnx::Counting::on_device;
  throw Error(ErrorKind::bad_option, fmt::format("ANYBATCH_COUNTING: cannot read '{}'", chosen),
              "it takes host|device");
}

}  // namespace anybatch::engine
