#include "engine/engine_file.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <nlohmann/json.hpp>

#include "base/error.hpp"
#include "base/hash.hpp"
#include "calibration/calibrated_inputs.hpp"
#include "engine/verdict_file.hpp"

namespace anybatch::engine {
namespace {

using Json = nlohmann::json;

static_assert(std::endian::native == std::endian::little, "engine files are little-endian");

constexpr std::string_view magic = "ANYBATCH";
constexpr std::uint64_t format_version = 2;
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

Json append_blob(std::string& file, std::string_view blob) {
  file.resize(round_up(std::ssize(file), blob_alignment));
  Json place = {file.size(), blob.size()};
  file += blob;
  return place;
}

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
               {"input_limits", Json::object()},
               {"preprocess", precisions.calibration.preprocess}};
  for (const auto& [node, precision] : precisions.layers) json["layers"][node] = to_string(precision);
  for (const auto& [name, range] : precisions.calibration.ranges) json["ranges"][name] = {range.scale, range.negative};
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
    precisions.calibration.ranges[name] = {range.at(0).get<float>(), range.at(1).get<bool>()};
  }
  json.at("input_means").get_to(precisions.calibration.input_means);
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
  if (header.version == 0 || header.checksum != hash_of(file.substr(checked_from))) {
    throw damaged("its checksum does not match");
  }
  if (header.manifest_offset > file.size()) throw damaged("its manifest lies outside it");
  return header;
}

EngineFile parse_manifest(const Json& manifest, std::uint64_t version, const onnx::Bytes& bytes) {
  onnx::Files files{{blob_at(bytes.view, manifest.at("model")), bytes.owner}};
  for (const auto& [name, place] : manifest.at("external_data").items()) {
    files.external[name] = {blob_at(bytes.view, place), bytes.owner};
  }
  const Options options = parse_options(manifest.at("options"));
  const onnx::Model model = onnx::Model::parse(std::move(files));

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

std::string print_engine_file(const Blueprint& blueprint, const SavedKernels& saved) {
  std::string file(sizeof(Header), '\0');
  Json manifest = {{"model", append_blob(file, blueprint.model.files().model.view)},
                   {"external_data", Json::object()},
                   {"options", print_options(blueprint.options)},
                   {"verdict", print_verdict(blueprint.verdict)},
                   {"recipe", print_precisions(blueprint.precisions)},
                   {"calibration", print_calibration(blueprint.calibration)},
                   {"cache", {{"release", saved.release}, {"device", saved.device}, {"entries", Json::array()}}}};
  for (const auto& [name, bytes] : blueprint.model.files().external) {
    manifest["external_data"][name] = append_blob(file, bytes.view);
  }
  for (const auto& [key, value] : saved.kernels) {
    manifest["cache"]["entries"].push_back({append_blob(file, key), append_blob(file, value)});
  }

  Header header{.manifest_offset = file.size()};
  file += manifest.dump(-1, ' ', false, Json::error_handler_t::replace);
  std::ranges::copy(magic, header.start.begin());
  header.file_size = file.size();
  std::memcpy(file.data(), &header, sizeof(header));
  header.checksum = hash_of(std::string_view(file).substr(checked_from));
  std::memcpy(file.data(), &header, sizeof(header));
  return file;
}

EngineFile parse_engine_file(const onnx::Bytes& bytes) {
  const Header header = checked_header(bytes.view);
  try {
    return parse_manifest(Json::parse(bytes.view.substr(header.manifest_offset)), header.version, bytes);
  } catch (const Json::exception& error) {
    throw damaged(fmt::format("its manifest cannot be read ({})", error.what()));
  }
}

}  // namespace anybatch::engine
