#include "engine/engine_file.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <nlohmann/json.hpp>

#include "base/error.hpp"
#include "base/system/mapped_file.hpp"
#include "calibration/calibrated_inputs.hpp"
#include "engine/verdict_file.hpp"

namespace anybatch::engine {
namespace {

using Json = nlohmann::json;

static_assert(std::endian::native == std::endian::little, "engine files are little-endian");

constexpr std::string_view magic = "ANYBATCH";
constexpr std::uint64_t format_version = 5;
constexpr int64_t blob_alignment = 64;

struct Header {
  std::array<char, magic.size()> start{};
  std::uint64_t version = format_version;
  std::uint64_t checksum = 0;  ///< Of all that follows it.
  std::uint64_t file_size = 0;
  std::uint64_t manifest_offset = 0;
};
constexpr std::size_t checked_from = offsetof(Header, file_size);

Error damaged(std::string_view cause) {
  return {ErrorKind::bad_file, fmt::format("the engine file is damaged: {}", cause),
          "copy it again, or build it again from the ONNX model"};
}

/// In parts, so that little of a mapped file is in memory at once.
void pour(std::string_view bytes, const ByteSink& sink) {
  constexpr std::size_t part_size = 32 << 20;
  for (std::size_t start = 0; start < bytes.size(); start += part_size) {
    const std::string_view part = bytes.substr(start, part_size);
    sink(part);
    MappedFile::release(std::as_bytes(std::span(part)));
  }
}

/// What follows the header. It copies nothing.
class Body {
 public:
  Json add_blob(std::string_view blob) {
    static constexpr std::array<char, blob_alignment> zeros{};
    add({zeros.data(), static_cast<std::size_t>(round_up(end_, blob_alignment) - end_)});
    Json place = {end_, blob.size()};
    add(blob);
    return place;
  }
  void add(std::string_view piece) {
    pieces_.push_back(piece);
    end_ += std::ssize(piece);
  }
  std::uint64_t end() const { return end_; }
  void pour_into(const ByteSink& sink) const {
    for (const std::string_view piece : pieces_) pour(piece, sink);
  }

 private:
  std::vector<std::string_view> pieces_;
  int64_t end_ = sizeof(Header);
};

std::string_view blob_at(std::string_view file, const Json& place) {
  const auto offset = place.at(0).get<std::size_t>();
  const auto size = place.at(1).get<std::size_t>();
  if (offset > file.size() || size > file.size() - offset) throw damaged("a part lies outside it");
  return file.substr(offset, size);
}

std::string text_of(const Json& json) { return json.get<std::string>(); }

/// Values are read back by the parser that users' options go through, and so are checked as those are.
Options option_from(std::string_view name, const Json& text) {
  Options options;
  options.set(name, text_of(text));
  return options;
}

Precision precision_from(const Json& text) { return option_from("precision", text).precision; }

Json print_options(const Options& options) {
  Json json = {{"precision", to_string(options.precision)},
               {"preprocess", options.preprocess},
               {"shapes", options.shapes},
               {"batch_axis", Json::object()},
               {"outputs", options.outputs},
               {"seed", options.seed},
               {"tune_batch", options.tune_batch},
               {"max_memory", options.max_memory},
               {"threads", options.threads},
               {"calib_method", to_string(options.calib_method)},
               {"min_similarity", options.min_similarity},
               {"layer_precision", Json::array()}};
  for (const auto& [name, axis] : options.batch_axis) json["batch_axis"][name] = to_string(axis);
  for (const auto& [pattern, precision] : options.layer_precision) {
    json["layer_precision"].push_back(Json::array({pattern, to_string(precision)}));
  }
  return json;
}

Options parse_options(const Json& json) {
  Options options;
  for (const char* name : {"precision", "preprocess", "calib_method"}) options.set(name, text_of(json.at(name)));
  json.at("shapes").get_to(options.shapes);
  options.outputs = json.value("outputs", options.outputs);
  options.seed = json.value("seed", options.seed);
  json.at("tune_batch").get_to(options.tune_batch);
  json.at("max_memory").get_to(options.max_memory);
  json.at("threads").get_to(options.threads);
  json.at("min_similarity").get_to(options.min_similarity);
  for (const auto& [name, axis] : json.at("batch_axis").items()) {
    options.batch_axis[name] = option_from("batch_axis", axis).batch_axis.begin()->second;
  }
  for (const Json& pin : json.at("layer_precision")) {
    options.layer_precision.emplace_back(text_of(pin.at(0)), precision_from(pin.at(1)));
  }
  return options;
}

Json print_precisions(const PrecisionPlan& precisions) {
  Json json = {{"layers", Json::object()},
               {"ranges", Json::object()},
               {"input_means", precisions.calibration.input_means},
               {"shares", precisions.calibration.shares},
               {"input_limits", Json::object()},
               {"preprocess", precisions.calibration.preprocess}};
  for (const auto& [node, precision] : precisions.layers) json["layers"][node] = to_string(precision);
  for (const auto& [name, range] : precisions.calibration.ranges)
    json["ranges"][name] = {range.scale, range.negative, range.depth, range.smoothness};
  for (const auto& [name, limits] : precisions.calibration.input_limits) {
    json["input_limits"][name] = {limits.lowest, limits.highest};
  }
  return json;
}

PrecisionPlan parse_precisions(const Json& json, std::uint64_t version, const onnx::Model& model,
                               const Options& options) {
  PrecisionPlan precisions{options.precision};
  for (const auto& [node, own] : json.at("layers").items()) precisions.layers[node] = precision_from(own);
  for (const auto& [name, range] : json.at("ranges").items()) {
    const float depth = version < 4 ? 1 : range.at(2).get<float>();
    const float smoothness = version < 5 ? 0 : range.at(3).get<float>();
    if (std::min(depth, smoothness) < 0 || std::max(depth, smoothness) > 1)
      throw damaged(fmt::format("the range of '{}' is impossible", name));
    precisions.calibration.ranges[name] = {range.at(0).get<float>(), range.at(1).get<bool>(), depth, smoothness};
  }
  json.at("input_means").get_to(precisions.calibration.input_means);
  if (json.contains("shares")) json.at("shares").get_to(precisions.calibration.shares);
  check_shares(precisions.calibration.shares);
  if (version == 1) {
    settle_inputs(precisions, model, options.preprocess);
    return precisions;
  }
  for (const auto& [name, limits] : json.at("input_limits").items()) {
    precisions.calibration.input_limits[name] = {limits.at(0).get<float>(), limits.at(1).get<float>()};
  }
  precisions.calibration.preprocess = text_of(json.at("preprocess"));
  return precisions;
}

Json print_calibration(const std::optional<CalibrationInfo>& info) {
  if (!info) return nullptr;
  Json json = {{"samples", info->samples},
               {"method", info->method},
               {"min_similarity", info->min_similarity},
               {"similarity", Json::array()},
               {"raised_layers", info->raised_layers}};
  for (const Similarity& each : info->similarity) {
    json["similarity"].push_back({each.tensor, each.mean, each.lowest, each.measure, each.value, each.required});
  }
  return json;
}

std::optional<CalibrationInfo> parse_calibration(const Json& json, std::uint64_t version) {
  if (json.is_null()) return std::nullopt;
  CalibrationInfo info{json.at("samples").get<int64_t>(), text_of(json.at("method")),
                       json.at("min_similarity").get<double>()};
  for (const Json& each : json.at("similarity")) {
    const auto number = [&](std::size_t i) { return each.at(i).get<double>(); };
    const std::string tensor = text_of(each.at(0));
    info.similarity.push_back(
        version == 1 ? Similarity{tensor, number(1), number(2), "cosine", number(1), info.min_similarity}
                     : Similarity{tensor, number(1), number(2), text_of(each.at(3)), number(4), number(5)});
  }
  json.at("raised_layers").get_to(info.raised_layers);
  return info;
}

Header checked_header(std::string_view file) {
  Header header;
  if (file.size() < sizeof(header)) throw damaged("it is cut short");
  std::memcpy(&header, file.data(), sizeof(header));
  if (header.version > format_version) {
    throw Error(ErrorKind::unsupported,
                fmt::format("the engine file has format version {}, which is newer than this release's version {}",
                            header.version, format_version),
                "upgrade anybatch, or build the engine again from the ONNX model");
  }
  if (file.size() < header.file_size) {
    throw damaged(fmt::format("it is cut short, at {} of {} bytes", file.size(), header.file_size));
  }
  if (header.version == 0 ||
      header.checksum != hash_of_pieces([&](const ByteSink& sink) { pour(file.substr(checked_from), sink); })) {
    throw damaged("its checksum does not match");
  }
  if (header.manifest_offset > file.size()) throw damaged("its manifest lies outside it");
  return header;
}

onnx::LinkOptions saved_link_options(const Json& manifest, const onnx::Bytes& bytes, const Options& saved,
                                     const Options& given) {
  onnx::LinkOptions options = link_options(saved);
  for (const Json& place : manifest.value("functions", Json::array())) {
    options.functions.push_back(bytes.part(blob_at(bytes.view, place)));
  }
  for (const onnx::Bytes& file : link_options(given).functions) {
    if (std::ranges::count(options.functions, file.view, &onnx::Bytes::view) > 0) continue;
    throw Error(ErrorKind::bad_option, "an engine keeps the functions that it was built with",
                "leave them out of operators, or build the engine again from the ONNX model");
  }
  for (const Json& name : manifest.value("callables", Json::array())) {
    const auto found = given.operators.callables.find(text_of(name));
    if (found == given.operators.callables.end()) {
      throw Error(ErrorKind::bad_option,
                  fmt::format("the engine was built with a callable for '{}', which a file cannot hold", text_of(name)),
                  "give it again in operators, or build the engine with an ONNX function in its place");
    }
    options.callables.insert(*found);
  }
  return options;
}

EngineFile parse_manifest(const Json& manifest, std::uint64_t version, const onnx::Bytes& bytes, const Options& given) {
  // The checksum does not cover the header's version, so from version 3 on the manifest repeats it.
  if (manifest.value("version", std::min<std::uint64_t>(version, 2)) != version) throw damaged("its versions differ");
  onnx::Files files{bytes.part(blob_at(bytes.view, manifest.at("model")))};
  for (const auto& [name, place] : manifest.at("external_data").items()) {
    files.external[name] = bytes.part(blob_at(bytes.view, place));
  }
  Options options = parse_options(manifest.at("options"));
  if (given.seed != Options().seed) options.seed = given.seed;
  const onnx::Model model = onnx::Model::parse(std::move(files), saved_link_options(manifest, bytes, options, given));

  const Json& cache = manifest.at("cache");
  SavedKernels saved{text_of(cache.at("release")), text_of(cache.at("device"))};
  for (const Json& entry : cache.at("entries")) {
    saved.kernels.emplace(blob_at(bytes.view, entry.at(0)), blob_at(bytes.view, entry.at(1)));
  }
  return {{model, options, parse_verdict(manifest.value("verdict", Json()), model),
           parse_precisions(manifest.at("recipe"), version, model, options),
           parse_calibration(manifest.at("calibration"), version)},
          std::move(saved)};
}

}  // namespace

bool is_engine_file(std::string_view bytes) { return bytes.starts_with(magic); }

void print_engine_file(const Blueprint& blueprint, const SavedKernels& saved, const ByteSink& sink) {
  blueprint.model.files().check_unchanged();
  Body body;
  Json manifest = {{"version", format_version},
                   {"model", body.add_blob(blueprint.model.files().model.view)},
                   {"external_data", Json::object()},
                   {"options", print_options(blueprint.options)},
                   {"verdict", print_verdict(blueprint.verdict)},
                   {"recipe", print_precisions(blueprint.precisions)},
                   {"calibration", print_calibration(blueprint.calibration)},
                   {"cache", {{"release", saved.release}, {"device", saved.device}, {"entries", Json::array()}}}};
  for (const auto& [name, bytes] : blueprint.model.files().external) {
    manifest["external_data"][name] = body.add_blob(bytes.view);
  }
  const onnx::LinkOptions& linked = blueprint.model.options();
  for (const onnx::Bytes& function : linked.functions) manifest["functions"].push_back(body.add_blob(function.view));
  for (const auto& [name, callable] : linked.callables) manifest["callables"].push_back(name);
  for (const auto& [key, value] : saved.kernels) {
    manifest["cache"]["entries"].push_back({body.add_blob(key), body.add_blob(value)});
  }

  Header header{.manifest_offset = body.end()};
  const std::string text = manifest.dump(-1, ' ', false, Json::error_handler_t::replace);
  body.add(text);
  std::ranges::copy(magic, header.start.begin());
  header.file_size = body.end();
  const std::string_view header_bytes(reinterpret_cast<const char*>(&header), sizeof(header));
  header.checksum = hash_of_pieces([&](const ByteSink& hash) {
    hash(header_bytes.substr(checked_from));
    body.pour_into(hash);
  });
  sink(header_bytes);
  body.pour_into(sink);
  blueprint.model.files().check_unchanged();
}

onnx::LinkOptions link_options(const Options& options) {
  onnx::LinkOptions linked{options.outputs, {}, options.operators.callables, options.seed};
  for (const auto& path : options.operators.files) linked.functions.push_back(onnx::read_functions(path));
  for (const std::string& bytes : options.operators.functions) linked.functions.push_back(onnx::Bytes::owning(bytes));
  return linked;
}

EngineFile parse_engine_file(const onnx::Bytes& bytes, const Options& given) {
  const Header header = checked_header(bytes.view);
  try {
    return parse_manifest(Json::parse(bytes.view.substr(header.manifest_offset)), header.version, bytes, given);
  } catch (const Json::exception& error) {
    throw damaged(fmt::format("its manifest cannot be read ({})", error.what()));
  }
}

}  // namespace anybatch::engine
