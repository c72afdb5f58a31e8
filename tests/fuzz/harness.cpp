#include "harness.hpp"

#include <sys/mman.h>

#include <cstdlib>
#include <fstream>
#include <new>

#include "base/error.hpp"
#include "base/system/files.hpp"
#include "diagnostics/measure.hpp"
#include "diagnostics/verify.hpp"

// A large allocation fails, as it would on a small machine, and the product must cope.
extern "C" const char* __asan_default_options() {
  return "allocator_may_return_null=1:max_allocation_size_mb=32:alloc_dealloc_mismatch=0:quarantine_size_mb=32";
}

// The sanitizer's own ends the process where it should throw.
void* operator new(std::size_t bytes) {  // NOLINT(misc-new-delete-overloads)
  if (void* memory = std::malloc(bytes)) return memory;
  throw std::bad_alloc();
}

extern "C" int LLVMFuzzerTestOneInput(const char* data, std::size_t size) {
  anybatch::fuzz::may_refuse([&] { anybatch::fuzz::try_input({data, size}); });
  return 0;
}

namespace anybatch::fuzz {
namespace {

/// A model may ask for any amount of work, and doing it is no fault.
bool is_slow(const Engine& engine) {
  double work = 0;
  for (const LayerInfo& layer : engine.report().layers) work += static_cast<double>(layer.multiply_adds);
  return work > 2e6;
}

}  // namespace

void may_refuse(const std::function<void()>& work) {
  try {
    work();
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::internal) return;
    fmt::print(stderr, "SUMMARY: {}\n", error.message());
    std::abort();
  }
}

const Listener& silence() {
  static const Listener listener{.warning = [](std::string_view) {}};
  return listener;
}

Options confined(Options options) {
  options.device = "cpu";
  options.threads = 1;
  options.max_memory = 8 << 20;
  options.save_calib_cache.clear();
  return options;
}

std::span<const std::byte> small_model() {
  static const std::string bytes = read_file(ANYBATCH_SOURCE_DIR "/tests/fuzz/inputs/model/small-network");
  return std::as_bytes(std::span(bytes));
}

void run_examples(const Engine& engine) {
  if (is_slow(engine)) return;
  const std::map<std::string, Tensor> samples = engine::example_inputs(engine, 3);
  engine.run(Inputs(samples.begin(), samples.end()), silence());
}

void run_image(const Engine& engine) {
  if (is_slow(engine)) return;
  const std::vector<std::uint8_t> pixels(7 * 5 * 3, 200);
  engine.run({{"", std::vector{Image(pixels, 7, 5, PixelFormat::rgb)}}}, silence());
}

void exercise(const Engine& engine) {
  to_json(engine.report());
  if (is_slow(engine)) return;
  ensure(engine::verify(engine, {}, {}, silence()).batch_rule_holds, "the batch rule holds");
  const std::string saved = engine.serialize();
  try {
    Engine::load(std::as_bytes(std::span(saved)), confined(), silence());
  } catch (const Error& error) {
    ensure(error.kind() == ErrorKind::out_of_memory, "a saved engine loads, but " + error.message());
  }
}

std::filesystem::path file_holding(std::string_view content) {
  static const std::filesystem::path path = fmt::format("/proc/self/fd/{}", memfd_create("input", 0));
  std::ofstream(path, std::ios::binary) << content;
  return path;
}

}  // namespace anybatch::fuzz
