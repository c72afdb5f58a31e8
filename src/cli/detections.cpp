#include <fmt/format.h>

#include <algorithm>
#include <charconv>
#include <set>

#include "base/error.hpp"
#include "base/system/files.hpp"
#include "base/system/threads.hpp"
#include "cli/console.hpp"
#include "cli/results.hpp"
#include "data/images/draw.hpp"
#include "data/table.hpp"
#include "detect/coco.hpp"
#include "detect/geometry.hpp"
#include "engine/access.hpp"

// `anybatch run --detect`.
namespace anybatch::cli {
namespace {

namespace fs = std::filesystem;

Json json_list(const std::vector<float>& values) { return json_values({std::span(values), {std::ssize(values)}}); }

Json json_of(const Mask& mask) { return {{"size", {mask.height, mask.width}}, {"counts", coco_counts(mask)}}; }

Json json_of(const std::vector<Detection>& objects) {
  Json entries = Json::array();
  for (const Detection& o : objects) {
    Json entry = {{"box", json_list({o.left, o.top, o.right, o.bottom})},
                  {"score", json_number(o.score)},
                  {"class", o.class_index},
                  {"anchor", o.anchor}};
    if (!o.label.empty()) entry["label"] = o.label;
    if (o.angle) entry["angle"] = json_number(*o.angle);
    for (const auto& [x, y, score] : o.keypoints) entry["keypoints"].push_back(json_list({x, y, score}));
    if (o.mask) entry["mask"] = json_of(*o.mask);
    entries.push_back(std::move(entry));
  }
  return entries;
}

std::string name_of(const Detection& object) {
  return object.label.empty() ? std::to_string(object.class_index) : object.label;
}

std::string text_of(const std::vector<Detection>& objects) {
  if (objects.empty()) return "  nothing found\n";
  std::string text =
      fmt::format("  score     left      top    right   bottom{}  class\n", objects[0].angle ? "  angle" : "");
  for (const Detection& o : objects) {
    text += fmt::format("  {:.3f} {:8.1f} {:8.1f} {:8.1f} {:8.1f}{}  {}\n", o.score, o.left, o.top, o.right, o.bottom,
                        o.angle ? fmt::format(" {:6.3f}", *o.angle) : "", name_of(o));
  }
  return text;
}

/// COCO's result format.
class CocoResults {
 public:
  void add(const fs::path& file, const Found& found) {
    const Json image_id = new_image_id(file);
    knows_classes_ = found.classes > 0;
    for (const Detection& o : found.objects) {
      const Box box = upright_box(o);
      Json entry = {{"image_id", image_id},
                    {"category_id", found.classes == coco_classes ? coco_category(o.class_index) : o.class_index},
                    {"bbox", json_list({box.begin(), box.end()})},
                    {"score", json_number(o.score)}};
      for (const auto& [x, y, score] : o.keypoints) {
        for (const float value : {x, y, score}) entry["keypoints"].push_back(json_number(value));
      }
      if (o.mask) entry["segmentation"] = json_of(*o.mask);
      if (o.angle) {
        entry["rbox"] =
            json_list({(o.left + o.right) / 2, (o.top + o.bottom) / 2, o.right - o.left, o.bottom - o.top, *o.angle});
        std::vector<float> polygon;
        for (const auto& [x, y] : corners_of(o)) polygon.insert(polygon.end(), {x, y});
        entry["segmentation"] = Json::array({json_list(polygon)});
      }
      text_ += (text_.empty() ? "\n" : ",\n") + json_text(entry);
    }
  }

  void write(const fs::path& file, const Listener& listener) const {
    write_atomically(file, fmt::format("[{}\n]\n", text_));
    if (renamed_ > 0) {
      listener.warning(
          fmt::format("{} of the images have the name of an earlier one, so their image_id is their path", renamed_));
    }
    if (knows_classes_ || text_.empty()) return;
    listener.note(
        "category_id is the model's own number for a class; if it counts COCO's from 0 to 79, give --classes 80");
  }

 private:
  /// COCO names a file by its image's number. Any other file is known by its name.
  Json new_image_id(const fs::path& file) {
    const std::string stem = file.stem();
    std::uint64_t number = 0;
    const auto [end, failure] = std::from_chars(stem.data(), stem.data() + stem.size(), number);
    Json id = failure == std::errc{} && *end == '\0' ? Json(number) : Json(stem);
    renamed_ += ids_.contains(json_text(id)) ? 1 : 0;
    for (int copy = 1; !ids_.insert(json_text(id)).second; ++copy)
      id = copy == 1 ? file.string() : fmt::format("{} ({})", file.string(), copy);
    return id;
  }

  std::string text_;
  std::set<std::string> ids_;
  std::int64_t renamed_ = 0;
  bool knows_classes_ = true;
};

void draw(const fs::path& image, std::vector<Detection> objects, const fs::path& file) {
  const Canvas canvas(Image::read(image));
  std::ranges::reverse(objects);  // The best goes on top.
  for (const Detection& o : objects) {
    if (o.mask) canvas.tint(o.mask->pixels(), o.class_index);
  }
  for (const Detection& o : objects) {
    canvas.draw_frame(corners_of(o), fmt::format("{} {:.2f}", name_of(o), o.score), o.class_index);
    for (const Keypoint& point : o.keypoints) {
      if (point.score >= 0.5F) canvas.draw_dot({point.x, point.y}, o.class_index);
    }
  }
  canvas.save_jpeg(file);
}

class DetectionSink final : public Sink {
 public:
  DetectionSink(const Job& job, const RunSettings& settings, const Engine& engine)
      : job_(job),
        draws_(!settings.draw.empty()),
        decoder_(engine, settings.detect_options),
        labels_(settings.labels, engine),
        printer_(job.json),
        drawings_(settings.draw) {
    std::error_code failure;
    if (draws_) fs::create_directories(settings.draw, failure);
    if (failure) {
      throw Error(ErrorKind::bad_file, fmt::format("cannot make '{}': {}", settings.draw.string(), failure.message()));
    }
  }

  void add(const Results& results) override {
    std::vector<Found> all = objects_in(results, decoder_);
    for (std::size_t i = 0; i < all.size(); ++i) {
      const std::string& file = results.samples[i].origin;
      std::vector<Detection>& objects = all[i].objects;
      const std::span labels = labels_.of(all[i].classes);
      for (Detection& o : objects) {
        if (labels.empty()) break;
        o.label = o.class_index >= 0 && o.class_index < std::ssize(labels) ? labels[o.class_index]
                                                                           : std::to_string(o.class_index);
      }
      if (job_.json) printer_.add(file, "detections", json_of(objects));
      if (!job_.json && job_.output.empty()) printer_.add(file, text_of(objects));
      if (!job_.output.empty()) coco_.add(file, all[i]);
      if (draws_) draw(file, std::move(objects), drawings_.next(file));
    }
    printer_.flush();
  }

  void finish() override {
    if (!job_.output.empty()) coco_.write(job_.output, job_.listener);
    printer_.finish();
  }

 private:
  const Job& job_;
  bool draws_;
  Decoder decoder_;
  Labels labels_;
  RowPrinter printer_;
  CocoResults coco_;
  DrawingNames drawings_;
};

}  // namespace

std::vector<Found> objects_in(const Results& results, const Decoder& decoder) {
  std::vector<Found> found(results.samples.size());
  engine::with_threads_of(results.engine, [&] {
    parallel_for(std::ssize(found),
                 [&](std::int64_t i) { found[i] = decoder.decode(results.row(i), results.samples[i]); });
  });
  return found;
}

fs::path DrawingNames::next(const fs::path& image) {
  const std::string stem = image.stem();
  const int count = ++counts_[folded(stem)];  // Some file systems ignore case.
  return folder_ / fmt::format("{}.boxes{}.jpg", stem, count > 1 ? std::to_string(count) : "");
}

std::unique_ptr<Sink> detection_sink(const Job& job, const RunSettings& settings, const Engine& engine) {
  return std::make_unique<DetectionSink>(job, settings, engine);
}

}  // namespace anybatch::cli
