#pragma once

#include <string>

#include "server/models/catalogue.hpp"

// What the server says of itself and its models: JSON, whose keys are the fields of gRPC's messages too.
namespace anybatch::server {

std::string server_metadata();
std::string model_metadata(const Catalogue& catalogue, const Model& model);
std::string model_config(const Model& model);
std::string model_statistics(const std::vector<const Model*>& models);
/// An array.
std::string repository_index(const Catalogue& catalogue);

inline Refusal no_model_control() {
  return {status::forbidden, "no request may load or unload a model", "restart the server with the models to serve"};
}

}  // namespace anybatch::server
