#include "server/models/model.hpp"

#include <algorithm>
#include <set>

#include "base/rows.hpp"
#include "base/system/threads.hpp"
#include "base/text.hpp"
#include "data/convert.hpp"
#include "data/images/codecs.hpp"
#include "engine/access.hpp"
#include "server/log.hpp"
#include "server/models/classification.hpp"

namespace anybatch::server {
namespace {

using Clock = std::chrono::steady_clock;
using ByName = std::map<std::string, TensorSettings>;

/// Any request may give the same warning, so each is logged once.
Listener listener_for(const std::string& model) {
  struct Told {
    std::mutex mutex;
    std::set<std::string> warnings;
  };
  return {.warning = [model, told = std::make_shared<Told>()](std::string_view message) {
    const std::scoped_lock lock(told->mutex);
    if (told->warnings.emplace(message).second) log("warning", fmt::format("model '{}': {}", model, message));
  }};
}

const TensorSettings& settings_of(const ByName& all, const std::string& name) {
  static const TensorSettings none;
  const auto found = all.find(name);
  return found == all.end() ? none : found->second;
}

void check_names(const ByName& configured, const std::vector<TensorInfo>& infos) {
  for (const auto& [name, settings] : configured) {
    if (std::ranges::count(infos, name, &TensorInfo::name) > 0) continue;
    throw Error(ErrorKind::bad_option, fmt::format("config.pbtxt names '{}', which the model lacks", name),
                "it has " + quoted_list(infos, &TensorInfo::name));
  }
}

TensorFace face_of(const TensorInfo& info, const TensorSettings& settings) {
  TensorFace face{info.name, info.dtype, info.shape, std::nullopt, settings.format};
  if (info.batch_axis.kind == BatchAxis::Kind::stacked) face.shape.insert(face.shape.begin(), -1);
  if (info.batch_axis.kind != BatchAxis::Kind::none) {
    face.batch_axis = info.batch_axis.axis;
    if (std::ssize(face.shape) <= *face.batch_axis) face.shape.resize(*face.batch_axis + 1, -1);  // Of unknown rank.
    face.shape[*face.batch_axis] = -1;
  }
  face.shape = settings.shape.value_or(face.shape);
  return face;
}

/// Under the shape `to`, whose free sizes take those that `from` leaves free, in their order.
Tensor reshaped(const std::string& name, const Tensor& tensor, const Shape& from, Shape to) {
  if (!shape_fits(tensor.shape(), from)) {
    throw Refusal(status::malformed, fmt::format("'{}' has the shape {}, but config.pbtxt reshapes {}", name,
                                                 to_string(tensor.shape()), to_string(from)));
  }
  for (std::size_t axis = 0; axis < from.size(); ++axis) {
    if (from[axis] < 0) *std::ranges::find(to, -1) = tensor.shape()[axis];
  }
  return tensor.reshaped(std::move(to));
}

int64_t sample_bytes(const TensorFace& input) {
  auto bytes = static_cast<int64_t>(size_of(input.dtype));
  for (const int64_t size : input.shape) bytes *= std::max<int64_t>(size, 1);
  return bytes;
}

}  // namespace

/// One request on its way through the engine.
class Model::Attempt {
 public:
  Attempt(const Model& model, const InferRequest& request, const Client& client)
      : model_(model), settings_(model.settings_), request_(request), client_(client) {
    record([](Statistics& totals) { ++totals.pending; });
  }

  ~Attempt() {
    record([&](Statistics& totals) {
      --totals.pending;
      totals.last_request = std::chrono::system_clock::now();
      if (!failure_) return;
      ++totals.failures.at(static_cast<std::size_t>(*failure_));
      totals.failing += Clock::now() - start_;
    });
  }

  InferReply run() {
    Inputs inputs;
    for (const NamedTensor& input : request_.inputs) {
      if (inputs.contains(input.name)) throw malformed(input, "it is given twice");
      inputs[input.name] = input.type ? Input(tensor_of(input)) : Input(images_of(input));
    }
    const engine::Reply reply = submit(inputs);
    const Clock::time_point answered = Clock::now();
    InferReply result{settings_.name, std::to_string(settings_.version), request_.id, outputs_of(reply)};
    failure_.reset();
    record([&](Statistics& totals) {
      const Clock::time_point end = Clock::now();
      ++totals.successes;
      totals.samples += reply.samples;
      totals.launches += reply.leads_launch ? 1 : 0;
      totals.in_all += end - start_;
      totals.on_inputs += answered - start_ - reply.waited - reply.ran;
      totals.in_queue += reply.waited;
      totals.running += reply.ran;
      totals.on_outputs += end - answered;
    });
    return result;
  }

 private:
  void record(const std::function<void(Statistics&)>& change) const {
    const std::scoped_lock lock(model_.mutex_);
    change(model_.statistics_);
  }

  TensorView tensor_of(const NamedTensor& input) const {
    const TensorSettings& settings = settings_of(settings_.inputs, input.name);
    return settings.reshape ? reshaped(input.name, input.values, *settings.shape, *settings.reshape) : input.values;
  }

  std::vector<Image> images_of(const NamedTensor& input) const {
    if (!engine::preprocess_of(model_.engine_)) {
      throw malformed(input, "BYTES are taken as images, but the model has no preprocess",
                      "send a tensor, or start the server with --preprocess");
    }
    constexpr int64_t bytes_per_pixel = 4;
    for (const TensorFace& face : model_.inputs()) {
      if (face.name == input.name) client_.lease.take(2 * std::ssize(input.strings) * sample_bytes(face));
    }
    std::vector<std::optional<Image>> decoded(input.strings.size());
    const auto decode = [&](int64_t i) {
      try {
        const auto reserve = [&](int64_t pixels) { client_.lease.take(2 * pixels * bytes_per_pixel); };
        decoded[i] = decode_image(input.strings[i], reserve).image();
      } catch (const Error& error) {
        throw malformed(input, fmt::format("image {}: {}", i, error.message()), error.hint());
      }
    };
    engine::with_threads_of(model_.engine_, [&] { parallel_for(std::ssize(decoded), decode); });
    std::vector<Image> images;
    images.reserve(decoded.size());
    for (const std::optional<Image>& image : decoded) images.push_back(*image);
    return images;
  }

  engine::Reply submit(const Inputs& inputs) {
    const std::chrono::duration<double> timeout = request_.timeout.count() > 0 ? request_.timeout : settings_.timeout;
    const auto is_late = [&] { return timeout.count() > 0 && Clock::now() - start_ > timeout; };
    const auto promise = std::make_shared<std::promise<engine::Reply>>();
    std::future<engine::Reply> future = promise->get_future();
    try {
      engine::submit(model_.engine_, inputs,
                     {[promise](engine::Reply reply) { promise->set_value(std::move(reply)); }, model_.listener_,
                      [&] { return is_late() || client_.has_gone(); }});
    } catch (const Error& full) {
      failure_ = Failure::rejected;
      throw Refusal(status::unavailable, full.message(), full.hint());
    }
    engine::Reply reply = future.get();
    if (reply.is_cancelled) {
      failure_ = is_late() ? Failure::rejected : Failure::cancelled;
      throw failure_ == Failure::rejected ? Refusal(status::unavailable, "the request's timeout passed in the queue")
                                          : Refusal(status::cancelled, "the client has closed the connection");
    }
    if (!reply.error) return reply;
    if (reply.leads_launch) failure_ = Failure::backend;
    std::rethrow_exception(reply.error);
  }

  /// Those that were named, or all. Where samples may be padded, their true shapes come unasked.
  std::vector<NamedTensor> outputs_of(const engine::Reply& reply) const {
    std::vector<std::string> served;
    for (const auto& [name, tensor] : reply.outputs) {
      const bool is_shape = !served.empty() && name == served.back() + ".shape";
      if (settings_.outputs.empty() || settings_.outputs.contains(name) || is_shape) served.push_back(name);
    }
    std::vector<WantedOutput> wanted = request_.outputs;
    const auto is_wanted = [&](const std::string& name) {
      return std::ranges::count(wanted, name, &WantedOutput::name);
    };
    for (const std::string& name : served) {
      const bool is_needed =
          reply.samples > 1 && name.ends_with(".shape") && is_wanted(name.substr(0, name.rfind('.')));
      if ((request_.outputs.empty() || is_needed) && is_wanted(name) == 0) wanted.push_back({name});
    }
    std::vector<NamedTensor> outputs;
    for (const WantedOutput& output : wanted) {
      if (std::ranges::count(served, output.name) == 0) {
        throw Refusal(status::malformed, fmt::format("the model has no output '{}'", output.name),
                      "its outputs are " + quoted_list(served));
      }
      if (is_wanted(output.name) > 1) {
        throw Refusal(status::malformed, fmt::format("output '{}' is asked for twice", output.name));
      }
      outputs.push_back(output_of(output, reply));
    }
    return outputs;
  }

  NamedTensor output_of(const WantedOutput& wanted, const engine::Reply& reply) const {
    const TensorSettings& settings = settings_of(settings_.outputs, wanted.name);
    const std::vector<TensorInfo>& infos = model_.engine_.outputs();
    const auto info = std::ranges::find(infos, wanted.name, &TensorInfo::name);
    const BatchAxis axis = info == infos.end() ? BatchAxis() : info->batch_axis;
    // With max_batch_size 0, a client expects the shapes of the model itself.
    const bool is_whole = settings_.max_batch_size == 0 && reply.samples == 1;
    Tensor tensor = reply.outputs.at(wanted.name);
    if (is_whole && axis.kind == BatchAxis::Kind::stacked && tensor.shape().size() == info->shape.size() + 1) {
      tensor = row(tensor, 0);
    }
    if (settings.reshape) tensor = reshaped(wanted.name, tensor, *settings.reshape, *settings.shape);
    NamedTensor output{wanted.name, tensor.dtype(), tensor.shape(), tensor};
    if (wanted.classes == 0) return output;
    const bool has_rows = !is_whole && axis.kind != BatchAxis::Kind::none && axis.axis == 0 &&
                          !tensor.shape().empty() && tensor.shape().front() == reply.samples;
    if (reply.samples != 1 && (!has_rows || reply.outputs.contains(wanted.name + ".shape"))) {
      throw Refusal(status::malformed, fmt::format("output '{}' is not a row of scores for each sample", wanted.name),
                    "ask for its classification one sample at a time");
    }
    return classify(output, has_rows, wanted.classes, settings.labels, client_.lease);
  }

  const Model& model_;
  const ModelSettings& settings_;
  const InferRequest& request_;
  const Client& client_;
  Clock::time_point start_ = Clock::now();
  std::optional<Failure> failure_ = Failure::other;
};

Model::Model(ModelSettings settings)
    : settings_(std::move(settings)),
      listener_(listener_for(settings_.name)),
      engine_(Engine::load(settings_.file, settings_.options, listener_)) {
  check_names(settings_.inputs, engine_.inputs());
  check_names(settings_.outputs, engine_.outputs());
}

std::vector<TensorFace> Model::inputs() const {
  std::vector<TensorFace> faces;
  for (const TensorInfo& info : engine_.inputs())
    faces.push_back(face_of(info, settings_of(settings_.inputs, info.name)));
  return faces;
}

std::vector<TensorFace> Model::outputs() const {
  std::vector<TensorFace> faces;
  for (const TensorInfo& info : engine_.outputs()) {
    if (!settings_.outputs.empty() && !settings_.outputs.contains(info.name)) continue;
    faces.push_back(face_of(info, settings_of(settings_.outputs, info.name)));
    if (info.ragged && settings_.outputs.empty()) faces.push_back({info.name + ".shape", DType::i64, {-1, -1}, 0});
  }
  return faces;
}

Statistics Model::statistics() const {
  const std::scoped_lock lock(mutex_);
  return statistics_;
}

InferReply Model::infer(const InferRequest& request, const Client& client) const {
  return Attempt(*this, request, client).run();
}

InferRequest Model::bare_request(std::string_view body, Lease& lease) const {
  const std::vector<TensorFace> faces = inputs();
  const auto refusal = [](std::string_view problem) {
    return Refusal(status::malformed, fmt::format("the body has no JSON, but {}", problem), "describe it in JSON");
  };
  if (faces.size() != 1) throw refusal(fmt::format("the model has {} inputs", faces.size()));
  const TensorFace& face = faces.front();
  InferRequest request{.is_binary = true};
  if (engine::preprocess_of(engine_) && is_image(body) && std::ssize(body) != sample_bytes(face)) {
    request.inputs.push_back({face.name, std::nullopt, {1}, {}, {std::string(body)}});
    return request;
  }
  Shape shape = face.shape;
  const int64_t axis = face.batch_axis.value_or(std::ssize(shape));
  if (axis < std::ssize(shape) && shape[axis] < 0) shape[axis] = 1;
  if (std::ranges::count(shape, -1) > 1) throw refusal("the input has several free sizes");
  std::ranges::replace(shape, -1, std::ssize(body) / sample_bytes(face));
  request.inputs.push_back(declare_input(face.name, datatype_name(face.dtype), std::move(shape)));
  fill_from_bytes(request.inputs.back(), body, lease);
  return request;
}

}  // namespace anybatch::server
