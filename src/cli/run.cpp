#include <algorithm>
#include <deque>
#include <future>

#include "base/error.hpp"
#include "base/rows.hpp"
#include "base/system/threads.hpp"
#include "batching/feed.hpp"
#include "cli/commands.hpp"
#include "cli/console.hpp"
#include "cli/results.hpp"
#include "data/arrays/array_writer.hpp"
#include "engine/access.hpp"

namespace anybatch::cli {
namespace {

using std::int64_t;

/// Enough samples to keep a GPU busy, and few enough that large ones take little memory.
int64_t usual_batch(const Dataset& dataset) {
  constexpr int64_t most_samples = 128;
  constexpr int64_t most_bytes = 80 << 20;
  int64_t bytes = 1;
  for (const Sample& first : dataset.try_read(0, 1)) {
    for (const Tensor& tensor : first.tensors) bytes += std::ssize(tensor.bytes());
  }
  return std::clamp<int64_t>(most_bytes / bytes, 1, most_samples);
}

/// Takes the samples that could not be read out of `samples`, or throws for the first of them.
void drop_failures(std::vector<Sample>& samples, bool skip_bad, const Listener& listener) {
  std::erase_if(samples, [&](const Sample& sample) {
    if (!sample.failure) return false;
    const Error& error = *sample.failure;
    if (!skip_bad) {
      const std::string_view remedy = "--skip-bad goes on without such files";
      throw Error(error.kind(), error.message(),
                  error.hint().empty() ? std::string(remedy) : fmt::format("{}; {}", error.hint(), remedy));
    }
    listener.warning("skipped: " + error.message());
    return true;
  });
}

Tensor joined(const std::vector<TensorView>& batches_of_one, int axis) {
  const TensorView& first = batches_of_one.front();
  Tensor batch(first.dtype(), resized(first.shape(), axis, std::ssize(batches_of_one)));
  for (int64_t i = 0; i < std::ssize(batches_of_one); ++i) copy_row(batches_of_one[i], 0, batch, i, axis);
  return batch;
}

std::vector<std::unique_ptr<Sink>> sinks_for(const Job& job, const RunSettings& settings, const Engine& engine,
                                             const Dataset& dataset) {
  std::vector<std::unique_ptr<Sink>> sinks;
  if (settings.detect) {
    sinks.push_back(detection_sink(job, settings, engine));
    return sinks;
  }
  if (!job.output.empty()) sinks.push_back(array_sink(job, engine, dataset.needs_names()));
  if (job.output.empty() || job.json || settings.top > 0) sinks.push_back(printing_sink(job, settings, engine));
  return sinks;
}

std::vector<engine::OutputFile> outputs_of(const Job& job, const RunSettings& settings) {
  using Kind = engine::OutputKind;
  std::vector<engine::OutputFile> outputs = {{job.output, settings.detect ? Kind::json : Kind::arrays}};
  if (job.output.extension() == ".npy") outputs.push_back({ArrayWriter::text_beside(job.output, "files"), Kind::names});
  if (std::error_code absent; std::filesystem::is_directory(settings.draw, absent)) {
    DrawingNames names(settings.draw);
    for (const std::string& file : files_of(parse_sources(job.data)))
      outputs.push_back({names.next(file), Kind::drawing});
  }
  return outputs;
}

}  // namespace

void check_outputs(const Job& job, std::vector<engine::OutputFile> outputs, const std::filesystem::path& also_read) {
  std::vector<DataSource> data = parse_sources(job.data);
  data.push_back({also_read});
  engine::check_outputs(std::move(outputs), job.options, job.model, std::move(data));
}

/// A file of one array goes to the engine as one tensor, not a list, so that the outputs match the library's for that
/// array.
Results run_samples(const Engine& engine, const Dataset& dataset, std::span<const Sample> samples,
                    const Listener& listener) {
  const auto has_rows = [&] {
    return std::ranges::any_of(
        engine.inputs(), [](const TensorInfo& input) { return input.batch_axis.kind == BatchAxis::Kind::declared; });
  };
  const bool had_rows = has_rows();
  const bool bare = dataset.bare() && !had_rows;
  Inputs inputs = engine::inputs_of(dataset, samples);
  std::vector<Tensor> arrays;
  for (std::size_t i = 0; i < inputs.size() && dataset.uniform() && !samples.empty(); ++i) {
    const InputSlot& slot = dataset.slots()[i];
    if (!slot.batch_axis) continue;
    Input& input = inputs.at(slot.name);
    arrays.push_back(bare ? samples[0].tensors[i] : joined(std::get<std::vector<TensorView>>(input), *slot.batch_axis));
    input = TensorView(arrays.back());
  }
  Outputs outputs = engine.run(inputs, listener);
  // A model that is judged at its first run may have found that the rows are all one sample.
  const bool is_one_sample = had_rows && !has_rows();
  return {engine, is_one_sample ? samples.first(1) : samples, std::move(outputs), bare || is_one_sample};
}

void run_into(std::span<const std::unique_ptr<Sink>> sinks, const Engine& engine, const Dataset& dataset,
              const Job& job, const RunSettings& settings) {
  const int64_t total = dataset.size();
  const int64_t batch = settings.batch > 0 ? std::min(settings.batch, total + 1) : usual_batch(dataset);

  // Two batches are read while one runs, so that no core idles through the last image of a batch.
  const auto start_reading = [&](int64_t first) {
    return std::async(std::launch::async, [&, first] {
      std::vector<Sample> samples;
      with_threads(job.options.threads > 0 ? job.options.threads : available_threads(),
                   [&] { samples = dataset.try_read(first, batch); });
      return samples;
    });
  };
  const Stopwatch watch;
  int64_t done = 0;
  std::deque<std::future<std::vector<Sample>>> ahead;
  for (const int64_t first : {int64_t{0}, batch}) ahead.push_back(start_reading(std::min(first, total)));
  for (int64_t first = 0; first < std::max<int64_t>(total, 1); first += batch) {
    job.listener.progress("running", first, total);
    std::vector<Sample> samples = ahead.front().get();
    ahead.pop_front();
    if (first + 2 * batch < total) ahead.push_back(start_reading(first + 2 * batch));
    drop_failures(samples, settings.skip_bad, job.listener);
    if (samples.empty() && total > 0) continue;

    Listener listener = job.listener;
    listener.progress = [&](std::string_view, int64_t part, int64_t whole) {
      job.listener.progress("running", first + part * std::ssize(samples) / std::max<int64_t>(whole, 1), total);
    };
    const Results results = run_samples(engine, dataset, samples, listener);
    for (const auto& sink : sinks) sink->add(results);
    done += std::ssize(samples);
  }
  if (done == 0 && total > 0)
    throw Error(ErrorKind::bad_input, fmt::format("none of the {} images could be read", total));
  for (const auto& sink : sinks) sink->finish();
  job.listener.note(fmt::format("ran {} of {} samples in {:.2f} s, {:.1f} a second{}", done, total, watch.seconds(),
                                static_cast<double>(done) / watch.seconds(),
                                job.output.empty() ? "" : fmt::format("; wrote '{}'", job.output.string())));
}

void run(const Job& job, const RunSettings& settings) {
  check_outputs(job, outputs_of(job, settings), settings.labels);
  const Engine engine = Engine::load(job.model, job.options, job.listener);
  const Dataset dataset = engine::open_dataset(job.data, engine.inputs(), engine.report().preprocess, job.listener,
                                               engine::resampler_of(engine));
  run_into(sinks_for(job, settings, engine, dataset), engine, dataset, job, settings);
}

}  // namespace anybatch::cli
