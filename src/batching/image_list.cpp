#include "batching/image_list.hpp"

#include <algorithm>
#include <bit>

#include "base/error.hpp"
#include "base/rows.hpp"
#include "batching/feed.hpp"

namespace anybatch::engine {
namespace {

/// Null for a name that the model lacks, which the run will refuse.
const TensorInfo* info_of(const std::string& name, const std::vector<TensorInfo>& infos) {
  if (name.empty() && infos.size() == 1) return infos.data();
  const auto found = std::ranges::find(infos, name, &TensorInfo::name);
  return found == infos.end() ? nullptr : &*found;
}

/// Samples [first, first + count) as views. Nothing unless the input has `total` samples, each contiguous.
std::optional<Input> part_of(const Input& input, const TensorInfo& info, int64_t first, int64_t count, int64_t total) {
  if (info.batch_axis.kind == BatchAxis::Kind::none) return input;
  const auto cut = [&]<class Given>(const Given& given) -> std::optional<Input> {
    if constexpr (std::is_same_v<Given, TensorView>) {
      if (info.batch_axis.axis != 0 || given.shape().empty() || given.shape()[0] != total) return std::nullopt;
      return TensorView(rows({given, nullptr}, first, count));
    } else {
      if (std::ssize(given) != total) return std::nullopt;
      return Given(given.begin() + first, given.begin() + first + count);
    }
  };
  return std::visit(cut, input);
}

/// Adds one output, padded as a run pads it. `sized` says that a part came with its sizes.
void add_joined(const std::string& name, const std::vector<Tensor>& samples, int axis, bool sized,
                std::vector<Outputs::Entry>& entries) {
  Shape largest = samples.front().shape();
  for (const Tensor& sample : samples) {
    if (sample.shape().size() != largest.size()) {
      throw Error(ErrorKind::bad_input,
                  fmt::format("output '{}' has another rank for some images than for others", name),
                  "run these images in separate batches");
    }
    sized = sized || sample.shape() != largest;
    std::ranges::transform(sample.shape(), largest, largest.begin(), std::ranges::max);
  }
  Tensor all = Tensor::zeros(samples.front().dtype(), with_axis(largest, axis, std::ssize(samples)));
  Tensor sizes(DType::i64, {std::ssize(samples), std::ssize(largest)});
  for (int64_t i = 0; i < std::ssize(samples); ++i) {
    const Shape& shape = samples[i].shape();
    copy_row(samples[i].reshaped(with_axis(shape, axis, 1)), 0, all, i, axis);
    std::ranges::copy(shape, sizes.mutable_values<int64_t>().begin() + i * std::ssize(shape));
  }
  entries.emplace_back(name, all);
  if (sized) entries.emplace_back(name + ".shape", sizes);
}

}  // namespace

int64_t images_at_a_time(const TensorInfo& input, const Preprocess& preprocess) {
  constexpr double most_bytes = 128 << 20;
  // A free size is the photograph's own unless `preprocess` sets it, so a typical one is assumed.
  const double free_size = preprocess.size ? preprocess.size->width : preprocess.fit == Fit::stretch ? 2048 : 640;
  auto bytes = static_cast<double>(size_of(input.dtype));
  for (const int64_t size : slot_of(input).sample) bytes *= size > 0 ? static_cast<double>(size) : free_size;
  return static_cast<int64_t>(std::bit_floor(static_cast<unsigned>(std::clamp(most_bytes / bytes, 8.0, 1024.0))));
}

std::vector<Inputs> parts_of(const Inputs& inputs, const std::vector<TensorInfo>& infos,
                             const std::optional<Preprocess>& preprocess) {
  int64_t total = 0;
  int64_t each = 0;
  for (const auto& [name, input] : inputs) {
    const auto* images = std::get_if<std::vector<Image>>(&input);
    if (!preprocess || images == nullptr || std::ranges::none_of(*images, &Image::is_deferred)) continue;
    const TensorInfo* info = info_of(name, infos);
    if (info == nullptr) return {};
    total = std::ssize(*images);
    each = images_at_a_time(*info, *preprocess);
  }
  if (total <= each) return {};
  std::vector<Inputs> parts;
  for (int64_t first = 0; first < total; first += each) {
    Inputs& part = parts.emplace_back();
    for (const auto& [name, input] : inputs) {
      const TensorInfo* info = info_of(name, infos);
      if (info == nullptr) return {};
      std::optional<Input> piece = part_of(input, *info, first, std::min(each, total - first), total);
      if (!piece) return {};
      part[name] = std::move(*piece);
    }
  }
  return parts;
}

NextBatch in_parts(NextBatch next_batch, std::vector<TensorInfo> infos, std::optional<Preprocess> preprocess) {
  return [next_batch = std::move(next_batch), infos = std::move(infos), preprocess, parts = std::vector<Inputs>(),
          next = std::size_t{0}]() mutable -> std::optional<Inputs> {
    if (next < parts.size()) return parts[next++];
    std::optional<Inputs> batch = next_batch();
    parts = batch ? parts_of(*batch, infos, preprocess) : std::vector<Inputs>();
    next = 0;
    return parts.empty() ? batch : parts[next++];
  };
}

Outputs run_parts(const Engine& engine, const std::vector<Inputs>& parts, const Listener& listener) {
  const std::vector<TensorInfo>& infos = engine.outputs();
  std::vector<std::vector<Tensor>> samples(infos.size());
  std::vector<bool> sized(infos.size());
  for (int64_t part = 0; part < std::ssize(parts); ++part) {
    listener.progress("running", part, std::ssize(parts));
    Outputs outputs;
    try {
      outputs = engine.run(parts[part], listener);
    } catch (const Error& error) {
      if (part == 0) throw;
      throw error.within(fmt::format("counting from image {}", samples.front().size()));
    }
    const std::string& first = infos.front().name;
    for (int64_t i = 0; i < outputs.at(first).shape().at(batch_axis_of(engine, first)); ++i) {
      for (auto output = samples.begin(); const Outputs::Entry& entry : row_of(engine, outputs, i)) {
        output++->push_back(entry.second);
      }
    }
    for (std::size_t k = 0; k < infos.size(); ++k) sized[k] = sized[k] || outputs.contains(infos[k].name + ".shape");
  }
  std::vector<Outputs::Entry> entries;
  for (std::size_t k = 0; k < infos.size(); ++k) {
    add_joined(infos[k].name, std::exchange(samples[k], {}), batch_axis_of(engine, infos[k].name), sized[k], entries);
  }
  return Outputs(std::move(entries));
}

}  // namespace anybatch::engine
