#include "diagnostics/scoring/annotations.hpp"

#include <nlohmann/json.hpp>

#include "base/error.hpp"
#include "data/table.hpp"

namespace anybatch::scoring {
namespace {

using Json = nlohmann::json;

Error not_annotations(const std::filesystem::path& file, std::string_view cause) {
  return {ErrorKind::bad_file, fmt::format("'{}' does not hold COCO annotations: {}", file.string(), cause),
          "a detector is scored by a JSON file with images, annotations and categories"};
}

}  // namespace

Annotations read_annotations(const std::filesystem::path& file) {
  try {
    const Json json = Json::parse(read_text(file));
    Annotations annotations;
    for (const Json& category : json.at("categories"))
      annotations.categories[category.at("id")] = category.value("name", "");

    std::map<Json, Annotations::Image> images;  // An id is a number or a name.
    for (const Json& image : json.at("images")) {
      const Json& id = image.at("id");
      if (!id.is_primitive() || images.contains(id)) throw not_annotations(file, "each image needs an id of its own");
      const auto side = [&](const char* key) {
        return image.contains(key) && image.at(key).is_number() ? image.at(key).get<std::int64_t>() : 0;
      };
      images[id] = {image.at("file_name"), side("width"), side("height")};
    }
    for (const Json& box : json.at("annotations")) {
      const auto image = images.find(box.at("image_id"));
      const Json& crowd = box.contains("iscrowd") ? box.at("iscrowd") : box;
      const TrueBox truth{box.at("bbox"), box.at("category_id"), crowd == 1 || crowd == true};
      // As pycocotools does, so that a file may be cut down by its lists of images and categories alone.
      if (image != images.end() && annotations.categories.contains(truth.category))
        image->second.boxes.push_back(truth);
    }
    for (auto& [id, image] : images) annotations.images.push_back(std::move(image));
    return annotations;
  } catch (const Json::exception& error) {
    const std::string_view what = error.what();
    throw not_annotations(file, what.substr(what.find(' ') + 1, 200));
  }
}

}  // namespace anybatch::scoring
