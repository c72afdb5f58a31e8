#include "calibration/sample_store.hpp"

#include <algorithm>
#include <filesystem>
#include <list>

#include "base/rows.hpp"
#include "batching/feed.hpp"
#include "batching/image_list.hpp"
#include "data/convert.hpp"
#include "data/open_file.hpp"

namespace anybatch::engine {
namespace {

/// Each tensor as its rank, its sizes and its bytes.
class Spool {
 public:
  explicit Spool(const BatchRule& rule) : file_(std::filesystem::temp_directory_path(), OpenFile::Mode::scratch) {
    for (const InputRule& input : rule.inputs) dtypes_.push_back(input.dtype);
  }

  void append(const Tensor& tensor) {
    const Shape head = with_axis(tensor.shape(), 0, std::ssize(tensor.shape()));
    for (const std::span<const std::byte> part : {std::as_bytes(std::span(head)), tensor.bytes()}) {
      file_.write(end_, part);
      end_ += std::ssize(part);
    }
  }

  SampleTensors read(int64_t& offset) const {
    const auto fill = [&](std::span<std::byte> part) {
      file_.read(offset, part);
      offset += std::ssize(part);
    };
    SampleTensors sample;
    for (const DType dtype : dtypes_) {
      int64_t rank = 0;
      fill(std::as_writable_bytes(std::span(&rank, 1)));
      Shape shape(rank);
      fill(std::as_writable_bytes(std::span(shape)));
      fill(sample.emplace_back(dtype, shape).mutable_bytes());
    }
    return sample;
  }

 private:
  OpenFile file_;
  std::vector<DType> dtypes_;
  int64_t end_ = 0;
};

/// Calibration samples are given before an engine exists to ask, so their types are converted, and an array may be one
/// sample or a batch. `converted` owns the new tensors.
Inputs in_model_types(const BatchRule& rule, Inputs inputs, std::list<Tensor>& converted) {
  for (auto& [name, given] : inputs) {
    const InputRule& input = rule.inputs[rule.input_index(name)];
    const auto convert = [&](TensorView& view) {
      view = converted.emplace_back(convert_input({view, nullptr}, input.dtype));
    };
    if (auto* whole = std::get_if<TensorView>(&given)) {
      const bool one_sample =
          input.batch_axis.kind == BatchAxis::Kind::declared && whole->shape().size() + 1 == input.shape.size();
      if (one_sample) given = std::vector{*whole};
    }
    if (auto* whole = std::get_if<TensorView>(&given)) convert(*whole);
    if (auto* list = std::get_if<std::vector<TensorView>>(&given)) std::ranges::for_each(*list, convert);
  }
  return inputs;
}

}  // namespace

SampleStore::SampleStore(const Samples& samples, const BatchRule& rule, const std::string& preprocess,
                         const Listener& listener) {
  if (const auto* path = std::get_if<std::filesystem::path>(&samples)) {
    open_files({path->string()}, rule, preprocess, listener);
  } else if (const auto* sources = std::get_if<std::vector<std::string>>(&samples)) {
    open_files(*sources, rule, preprocess, listener);
  } else if (const auto* inputs = std::get_if<Inputs>(&samples)) {
    std::optional<Inputs> only = *inputs;
    spool([&] { return std::exchange(only, std::nullopt); }, rule, preprocess);
  } else if (const auto* next_batch = std::get_if<NextBatch>(&samples)) {
    spool(*next_batch, rule, preprocess);
  }
}

void SampleStore::open_files(const std::vector<std::string>& sources, const BatchRule& rule,
                             const std::string& preprocess, const Listener& listener) {
  const Dataset dataset = open_dataset(sources, {rule.inputs.begin(), rule.inputs.end()}, preprocess, listener);
  size_ = dataset.size();
  read_ = [dataset](int64_t first, int64_t count, int64_t&) {
    std::vector<SampleTensors> samples;
    for (Sample& sample : dataset.read(first, count)) samples.push_back(std::move(sample.tensors));
    return samples;
  };
}

void SampleStore::spool(const NextBatch& next_batch, BatchRule rule, const std::string& preprocess) {
  if (rule.batching == Batching::one_only) rule.batching = Batching::alone;
  const auto file = std::make_shared<Spool>(rule);
  const std::optional<Preprocess> settings = preprocess_from(preprocess);
  const NextBatch next_part = in_parts(next_batch, {rule.inputs.begin(), rule.inputs.end()}, settings);
  while (const std::optional<Inputs> inputs = next_part()) {
    std::list<Tensor> converted;
    const Batch batch = check_inputs(rule, in_model_types(rule, *inputs, converted), settings);
    for (int64_t sample = 0; sample < batch.samples; ++sample) {
      for (std::size_t i = 0; i < batch.inputs.size(); ++i) {
        const Given& given = batch.inputs[i];
        const Tensor& tensor = given.tensors[given.listed ? sample : 0];
        file->append(rule.inputs[i].shared() ? tensor : sample_of(tensor, given.axis, given.listed ? 0 : sample));
      }
    }
    size_ += batch.samples;
  }
  read_ = [file](int64_t, int64_t count, int64_t& offset) {
    std::vector<SampleTensors> samples(count);
    for (SampleTensors& sample : samples) sample = file->read(offset);
    return samples;
  };
}

void SampleStore::for_each(int64_t count, const Visit& visit) const {
  int64_t cursor = 0;
  for (int64_t first = 0; first < size_; first += count) {
    visit(first, read_(first, std::min(count, size_ - first), cursor));
  }
}

int64_t batch_limit(const BatchRule& rule, int64_t wanted) {
  return std::ranges::any_of(rule.inputs, &InputRule::shared) ? 1 : wanted;
}

Batch batch_of(const BatchRule& rule, std::span<const SampleTensors> samples) {
  Batch batch{std::ssize(samples)};
  for (std::size_t i = 0; i < rule.inputs.size(); ++i) {
    if (rule.inputs[i].shared()) {
      batch.inputs.push_back({{samples.front()[i]}});
      continue;
    }
    Given& given = batch.inputs.emplace_back(Given{{}, rule.inputs[i].batch_axis.axis, true});
    for (const SampleTensors& sample : samples) {
      given.tensors.push_back(sample[i].reshaped(with_axis(sample[i].shape(), given.axis, 1)));
    }
  }
  return batch;
}

std::vector<Group> calls_of(BatchRule rule, std::span<const SampleTensors> samples) {
  if (rule.batching == Batching::groups) rule.batching = Batching::copies;
  return split(rule, batch_of(rule, samples)).groups;
}

std::vector<Tensor> by_sample(std::span<const Piece> pieces) {
  std::vector<Tensor> tensors;
  for (const Piece& piece : pieces) {
    for (int64_t i = 0; i < std::ssize(piece.calls); ++i) {
      tensors.resize(std::max<std::size_t>(tensors.size(), piece.calls[i] + 1));
      tensors[piece.calls[i]] = row(piece.values, i);
    }
  }
  return tensors;
}

}  // namespace anybatch::engine
