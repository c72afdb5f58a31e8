#pragma once

#include <map>
#include <set>

#include "server/models/model.hpp"

namespace anybatch::server {

/// The models that are served. It never changes once the ports are open.
class Catalogue {
 public:
  using Versions = std::map<std::int64_t, Model>;

  /// Builds or loads the model.
  void add(const ModelSettings& settings);
  /// Notes a model of the repository that cannot be served.
  void add_failure(const std::string& name) { failures_.insert(name); }

  /// With no `version`, the latest. Throws a refusal if there is none.
  const Model& find(const std::string& name, const std::string& version) const;
  bool has(const std::string& name, const std::string& version) const;
  /// With no `name`, of all models; with no `version`, all versions.
  std::vector<const Model*> all(const std::string& name = {}, const std::string& version = {}) const;
  const std::set<std::string>& failures() const { return failures_; }

 private:
  std::map<std::string, Versions> models_;
  std::set<std::string> failures_;
};

}  // namespace anybatch::server
