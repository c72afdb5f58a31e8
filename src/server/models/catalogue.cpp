#include "server/models/catalogue.hpp"

#include "base/text.hpp"

namespace anybatch::server {

void Catalogue::add(const ModelSettings& settings) {
  if (has(settings.name, std::to_string(settings.version))) {
    throw Error(ErrorKind::bad_option, fmt::format("two models are named '{}'", settings.name),
                "a model is named after its file, so rename one");
  }
  Versions built;
  built.emplace(settings.version, settings);
  models_[settings.name].merge(built);
}

bool Catalogue::has(const std::string& name, const std::string& version) const {
  const auto found = models_.find(name);
  if (found == models_.end()) return false;
  for (const auto& [number, model] : found->second) {
    if (version.empty() || version == std::to_string(number)) return true;
  }
  return false;
}

const Model& Catalogue::find(const std::string& name, const std::string& version) const {
  if (has(name, version))
    return version.empty() ? models_.at(name).rbegin()->second : models_.at(name).at(std::stoll(version));
  if (models_.contains(name)) {
    throw Refusal(status::not_found, fmt::format("model '{}' has no version '{}'", name, version),
                  fmt::format("its latest is {}", models_.at(name).rbegin()->first));
  }
  if (failures_.contains(name)) {
    throw Refusal(status::not_found, fmt::format("model '{}' could not be loaded", name), "the server's log says why");
  }
  throw Refusal(status::not_found, fmt::format("there is no model '{}'", name),
                "the models are " + quoted_list(models_, [](const auto& entry) { return entry.first; }));
}

std::vector<const Model*> Catalogue::all(const std::string& name, const std::string& version) const {
  if (!name.empty()) {
    const Model& named = find(name, version);
    if (!version.empty()) return {&named};
  }
  std::vector<const Model*> found;
  for (const auto& [each, versions] : models_) {
    if (!name.empty() && each != name) continue;
    for (const auto& [number, model] : versions) found.push_back(&model);
  }
  return found;
}

}  // namespace anybatch::server
