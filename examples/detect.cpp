// Finds the objects in any number of images, of any sizes, in one batch:
//   detect yolov5s.onnx yolo a.jpg b.jpg c.jpg d.jpg
#include <anybatch/anybatch.hpp>
#include <cstdio>

int main(int argc, char** argv) {
  if (argc < 4) {
    std::fputs("usage: detect MODEL PREPROCESS IMAGE...\n", stderr);
    return 2;
  }
  try {
    const auto engine = anybatch::Engine::load(argv[1], {.preprocess = argv[2]});

    // The pixels of a cv::Mat need no copy: anybatch::Image({mat.data, mat.dataend}, mat.cols, mat.rows,
    // anybatch::PixelFormat::bgr, mat.step).
    std::vector<anybatch::Image> images;
    for (int i = 3; i < argc; ++i) images.push_back(anybatch::Image::deferred(argv[i]));

    const auto objects = anybatch::detect(engine, images);
    for (std::size_t i = 0; i < images.size(); ++i) {
      for (const anybatch::Detection& object : objects[i]) {
        std::printf("%s: class %d, score %.2f, box %.0f %.0f %.0f %.0f\n", argv[3 + i], object.class_index,
                    object.score, object.left, object.top, object.right, object.bottom);
      }
    }
  } catch (const anybatch::Error& error) {
    std::fprintf(stderr, "error: %s\n", error.what());
    return 1;
  }
}
