#include <fmt/format.h>

#include <algorithm>
#include <charconv>

#include "base/error.hpp"
#include "base/system/files.hpp"
#include "cli/console.hpp"
#include "cli/results.hpp"
#include "data/images/draw.hpp"
#include "detect/heads.hpp"

// `anybatch run --detect`.
namespace anybatch::cli {
namespace {

namespace fs = std::filesystem;

constexpr int coco_classes = 80;

/// COCO numbers its 80 classes from 1 to 90, with gaps.
int coco_category(int class_index) {
  int category = class_index + 1;
  for (const int unused : {12, 26, 29, 30, 45, 66, 68, 69, 71, 83}) category += category >= unused ? 1 : 0;
  return category;
}

/// COCO names a file by its image's number. Any other file is known by its name.
std::string coco_image_id(const fs::path& file) {
  const std::string stem = file.stem();
  std::uint64_t number = 0;
  const auto [end, failure] = std::from_chars(stem.data(), stem.data() + stem.size(), number);
  return failure == std::errc{} && *end == '\0' ? std::to_string(number) : json_string(stem);
}

class DetectionSink final : public Sink {
 public:
  DetectionSink(const Job& job, const RunSettings& settings)
      : job_(job),
        settings_(settings),
        labels_(read_labels(settings.labels)),
        printer_(job.json),
        drawings_(settings.draw) {
    check(settings.detect_options);
    std::error_code failure;
    if (!settings.draw.empty()) fs::create_directories(settings.draw, failure);
    if (failure) {
      throw Error(ErrorKind::bad_file, fmt::format("cannot make '{}': {}", settings.draw.string(), failure.message()));
    }
  }

  void add(const Results& results) override {
    const DetectOptions& options = settings_.detect_options;
    for (std::int64_t i = 0; i < std::ssize(results.samples); ++i) {
      const Sample& sample = results.samples[i];
      if (!sample.placement) throw Error(ErrorKind::bad_option, "--detect needs images, not arrays");
      Candidates candidates = read_head(results.row(i), sample.placement->tensor, options);
      const int classes = candidates.classes;
      if (classes > 0) check_labels(settings_.labels, labels_, classes);
      const std::vector<Detection> objects = select_boxes(std::move(candidates), *sample.placement, options);
      if (job_.output.empty() || job_.json)
        printer_.add(sample.origin, job_.json ? json_of(objects) : text_of(objects));
      if (!job_.output.empty()) add_coco(sample.origin, objects, classes == coco_classes);
      if (!settings_.draw.empty()) draw(sample.origin, objects);
    }
    printer_.flush();
  }

  void finish() override {
    if (!job_.output.empty()) write_atomically(job_.output, fmt::format("[{}\n]\n", coco_));
    printer_.finish();
  }

 private:
  std::string label_of(const Detection& object) const {
    const bool named = object.class_index >= 0 && object.class_index < std::ssize(labels_);
    return named ? labels_[object.class_index] : std::to_string(object.class_index);
  }

  std::string text_of(const std::vector<Detection>& objects) const {
    if (objects.empty()) return "  nothing found\n";
    std::string text = "  score     left      top    right   bottom  class\n";
    for (const Detection& o : objects) {
      text += fmt::format("  {:.3f} {:8.1f} {:8.1f} {:8.1f} {:8.1f}  {}\n", o.score, o.left, o.top, o.right, o.bottom,
                          label_of(o));
    }
    return text;
  }

  std::string json_of(const std::vector<Detection>& objects) const {
    std::vector<std::string> entries(objects.size());
    std::ranges::transform(objects, entries.begin(), [&](const Detection& o) {
      return fmt::format(R"({{"box": [{}, {}, {}, {}], "score": {}, "class": {}, "anchor": {}{}}})", o.left, o.top,
                         o.right, o.bottom, o.score, o.class_index, o.anchor,
                         labels_.empty() ? "" : ", \"label\": " + json_string(label_of(o)));
    });
    return fmt::format(R"("detections": [{}])", fmt::join(entries, ", "));
  }

  void add_coco(const fs::path& file, const std::vector<Detection>& objects, bool coco_numbers) {
    for (const Detection& o : objects) {
      coco_ += coco_.empty() ? "\n" : ",\n";
      coco_ += fmt::format(R"({{"image_id": {}, "category_id": {}, "bbox": [{}, {}, {}, {}], "score": {}}})",
                           coco_image_id(file), coco_numbers ? coco_category(o.class_index) : o.class_index, o.left,
                           o.top, o.right - o.left, o.bottom - o.top, o.score);
    }
  }

  void draw(const fs::path& file, std::vector<Detection> objects) {
    const Canvas canvas(Image::read(file));
    std::ranges::reverse(objects);  // The best goes on top.
    for (const Detection& o : objects) {
      canvas.draw_box({o.left, o.top, o.right, o.bottom}, fmt::format("{} {:.2f}", label_of(o), o.score),
                      o.class_index);
    }
    canvas.save_jpeg(drawings_.next(file));
  }

  const Job& job_;
  const RunSettings& settings_;
  std::vector<std::string> labels_;
  RowPrinter printer_;
  std::string coco_;
  DrawingNames drawings_;
};

}  // namespace

fs::path DrawingNames::next(const fs::path& image) {
  const std::string stem = image.stem();
  const int count = ++counts_[stem];
  return folder_ / fmt::format("{}.boxes{}.jpg", stem, count > 1 ? std::to_string(count) : "");
}

std::unique_ptr<Sink> detection_sink(const Job& job, const RunSettings& settings) {
  return std::make_unique<DetectionSink>(job, settings);
}

}  // namespace anybatch::cli
