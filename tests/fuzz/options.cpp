// Text that steers a build: a TensorRT calibration cache, or else a command line of trtexec with a flag on each line,
// among which anybatch's own may stand.
#include "calibration/cache_file.hpp"
#include "cli/trtexec/flags.hpp"
#include "harness.hpp"

namespace anybatch::fuzz {
namespace {

Options with_cache(std::string_view cache) {
  Options options{.precision = Precision::int8, .calib = file_holding(cache)};
  options.set("shapes", "x:1x3x8x8");
  return options;
}

Options from_flags(std::string_view lines) {
  const cli::TrtexecFlags flags(cli::split(lines, '\n'), silence());
  may_refuse([&] { flags.numbers("percentile", {}); });
  may_refuse([&] { flags.named_values("loadInputs"); });
  Options options = flags.options(silence());
  may_refuse([&] { std::ranges::copy(flags.pins(silence()), std::back_inserter(options.layer_precision)); });
  options.calib = {};  // It would name a file of this machine.
  static const std::vector<float> samples = {1, -2, 3, 0.5F, 0, 7};
  if (options.precision == Precision::int8) options.calib = Inputs{{"x", TensorView(std::span(samples), {2, 3, 1, 1})}};
  return options;
}

}  // namespace

void try_input(std::string_view input) {
  const Options options = quant::starts_like_cache(input) ? with_cache(input) : from_flags(input);
  const Engine engine = Engine::build(small_model(), confined(options), silence());
  may_refuse([&] { run_examples(engine); });
  run_image(engine);
}

}  // namespace anybatch::fuzz
