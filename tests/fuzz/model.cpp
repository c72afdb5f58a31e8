// ONNX models, from their bytes through compiling to a run.
#include "base/hash.hpp"
#include "diagnostics/measure.hpp"
#include "harness.hpp"
#include "mutate_message.hpp"

extern "C" std::size_t LLVMFuzzerCustomMutator(char* data, std::size_t size, std::size_t room, unsigned seed) {
  return anybatch::fuzz::mutate_message({data, size}, seed).copy(data, room);
}

namespace anybatch::fuzz {

void try_input(std::string_view input) {
  const std::span<const std::byte> model = std::as_bytes(std::span(input));
  const std::uint64_t choice = hash_of(input);
  Options options = confined();
  // A model of one operator seldom has a batch axis.
  if (choice % 2 == 0) options.set("batch_axis", "new");
  const Engine exact = Engine::build(model, options, silence());
  exercise(exact);
  if (choice % 3 != 0) return;

  const std::map<std::string, Tensor> samples = engine::example_inputs(exact, 2);
  options.precision = choice % 9 == 0 ? Precision::fp16 : Precision::int8;
  options.calib = Inputs(samples.begin(), samples.end());
  options.calib_method = CalibMethod::minmax;
  exercise(Engine::build(model, options, silence()));
}

}  // namespace anybatch::fuzz
