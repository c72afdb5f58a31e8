// The C++ API for the Python package, which does the talking to NumPy: tensors cross as a type name, a shape and bytes.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <array>
#include <bit>

#include "anybatch/anybatch.hpp"
#include "base/error.hpp"
#include "data/convert.hpp"
#include "device_tensors.hpp"
#include "engine/options.hpp"
#include "mailbox.hpp"

namespace anybatch {
namespace {

namespace nb = nanobind;
namespace fs = std::filesystem;

using Bytes = nb::ndarray<const std::uint8_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
using Pixels = nb::ndarray<const std::uint8_t, nb::ndim<3>, nb::device::cpu>;
using Levels = nb::ndarray<const std::uint16_t, nb::c_contig, nb::device::cpu>;
using Given = std::map<std::string, std::variant<Tensor, std::vector<Tensor>, std::vector<Image>>>;
using Unlocked = nb::call_guard<nb::gil_scoped_release>;

/// Names in models and paths need not be UTF-8, and a message about them must still arrive.
nb::object lenient_text(std::string_view text) {
  return nb::steal(PyUnicode_DecodeUTF8(text.data(), std::ssize(text), "backslashreplace"));
}

nb::object helper(const char* name) { return nb::module_::import_("anybatch._messages").attr(name); }

void translate_error(const std::exception_ptr& thrown, void* /*payload*/) {
  constexpr std::array kinds = {"bad_option",  "bad_input", "bad_model",     "bad_file",
                                "unsupported", "device",    "out_of_memory", "internal"};
  try {
    std::rethrow_exception(thrown);
  } catch (const Error& error) {
    const nb::object type = helper("Error");
    const char* kind = kinds.at(static_cast<std::size_t>(error.kind()));
    PyErr_SetObject(type.ptr(), type(lenient_text(error.message()), lenient_text(error.hint()), kind).ptr());
  }
}

/// Each call is also a chance to answer Ctrl-C.
const Listener& python_listener() {
  const auto forward_to = [](const char* name) {
    return [name](std::string_view message) {
      const nb::gil_scoped_acquire lock;
      helper(name)(lenient_text(message));
    };
  };
  static const Listener listener{.warning = forward_to("warn"),
                                 .note = forward_to("note"),
                                 .progress = [](std::string_view, std::int64_t, std::int64_t) {
                                   const nb::gil_scoped_acquire lock;
                                   if (PyErr_CheckSignals() != 0) throw nb::python_error();
                                 }};
  return listener;
}

DType dtype_named(std::string_view name) {
  for (int i = 0; i <= static_cast<int>(DType::f64); ++i) {
    if (name_of(static_cast<DType>(i)) == name) return static_cast<DType>(i);
  }
  throw Error(ErrorKind::bad_input, fmt::format("got an array of {}", name), "pass booleans, integers or floats");
}

std::span<const std::byte> span_of(const Bytes& bytes) { return std::as_bytes(std::span(bytes.data(), bytes.size())); }

Inputs inputs_of(const Given& given) {
  Inputs inputs;
  for (const auto& [name, value] : given) {
    if (const auto* samples = std::get_if<std::vector<Tensor>>(&value)) {
      inputs[name] = std::vector<TensorView>(samples->begin(), samples->end());
    } else if (const auto* batch = std::get_if<Tensor>(&value)) {
      inputs[name] = TensorView(*batch);
    } else {
      inputs[name] = std::get<std::vector<Image>>(value);
    }
  }
  return inputs;
}

void bind_tensor(nb::module_& module) {
  nb::class_<Tensor>(module, "Tensor")
      .def("__init__",
           [](Tensor* self, std::string_view dtype, Shape shape, const Bytes& bytes) {
             const TensorView view(dtype_named(dtype), std::move(shape), span_of(bytes));
             new (self) Tensor(view, std::make_shared<Bytes>(bytes));
           })
      .def_prop_ro("dtype", [](const Tensor& self) { return name_of(self.dtype()); })
      .def_prop_ro("shape", [](const Tensor& self) { return self.shape(); })
      .def(
          "bytes",
          [](Tensor& self) {
            return nb::ndarray<nb::numpy, std::uint8_t>(self.mutable_bytes().data(), {self.bytes().size()});
          },
          nb::rv_policy::reference_internal)
      .def(
          "converted",
          [](const Tensor& self, std::string_view dtype) { return convert_input(self, dtype_named(dtype)); },
          Unlocked());
}

void bind_image(nb::module_& module) {
  nb::enum_<PixelFormat>(module, "PixelFormat")
      .value("grey", PixelFormat::grey)
      .value("rgb", PixelFormat::rgb)
      .value("bgr", PixelFormat::bgr);
  nb::class_<Image>(module, "Image")
      .def("__init__",
           [](Image* self, const Pixels& pixels, PixelFormat format) {
             const auto side = [&](int axis) {
               return static_cast<int>(std::min<std::size_t>(pixels.shape(axis), INT_MAX));
             };
             const std::int64_t stride = side(0) > 1 ? pixels.stride(0) : 0;
             const std::span bytes(pixels.data(), (side(0) - 1) * stride + pixels.shape(1) * pixels.shape(2));
             new (self) Image(bytes, side(1), side(0), format, stride, std::make_shared<Pixels>(pixels));
           })
      .def_prop_ro("format", &Image::format)
      .def(
          "pixels",
          [](const Image& self) {
            const auto size = [](int count) { return static_cast<std::size_t>(count); };
            return nb::ndarray<nb::numpy, const std::uint8_t>(
                self.row(0), {size(self.height()), size(self.width()), size(self.channels())}, {},
                {self.row_stride(), self.channels(), 1});
          },
          nb::rv_policy::reference_internal)
      .def(
          "levels",
          [](const Image& self) {
            return nb::ndarray<nb::numpy, const std::uint16_t>(self.levels().data(), {self.levels().size()});
          },
          nb::rv_policy::reference_internal)
      .def_static("from_levels",
                  [](const Levels& levels, int width, int height, PixelFormat format) {
                    return Image::from_levels({levels.data(), levels.size()}, width, height, format);
                  })
      .def_static("read", &Image::read, Unlocked())
      .def_static("deferred", &Image::deferred);
}

/// Any other object, such as a NumPy float32 or an integer beyond 64 bits, crosses as its str().
engine::OptionValue option_value(nb::handle value) {
  if (nb::isinstance<nb::bool_>(value)) return {nb::cast<bool>(value)};
  if (nb::isinstance<nb::float_>(value)) return {nb::cast<double>(value)};
  if (std::string text; nb::try_cast(value, text)) return {std::move(text)};
  if (fs::path path; nb::try_cast(value, path)) return {path.string()};
  if (nb::isinstance<nb::str>(value)) throw Error(ErrorKind::bad_option, "an option's text is not valid Unicode");
  if (nb::hasattr(value, "items")) {
    engine::OptionValue::Map map;
    for (const nb::handle name : value) map.emplace_back(nb::str(name).c_str(), option_value(value[name]));
    return {std::move(map)};
  }
  if (nb::isinstance<nb::iterable>(value)) {
    engine::OptionValue::List list;
    for (const nb::handle entry : value) list.push_back(option_value(entry));
    return {std::move(list)};
  }
  if (std::int64_t whole = 0; PyIndex_Check(value.ptr()) != 0 && nb::try_cast(value, whole)) return {whole};
  return {std::string(nb::str(value).c_str())};
}

/// The engine keeps, copies and calls this on any of its threads.
OperatorCallable as_operator(const nb::callable& function) {
  const std::shared_ptr<const nb::callable> kept(new nb::callable(function), [](const nb::callable* owned) {
    const nb::gil_scoped_acquire lock;
    delete owned;
  });
  return [kept](const std::vector<std::optional<Tensor>>& inputs, const std::map<std::string, Attribute>& attributes) {
    const nb::gil_scoped_acquire lock;
    // A failure comes back as its text, so that no Python exception crosses threads.
    const auto result = nb::cast<std::variant<std::string, std::vector<Tensor>>>((*kept)(inputs, attributes));
    if (const auto* failure = std::get_if<std::string>(&result)) throw Error(ErrorKind::bad_input, *failure);
    std::vector<Tensor> outputs;
    for (const Tensor& output : std::get<std::vector<Tensor>>(result)) outputs.push_back(Tensor::copy_of(output));
    return outputs;
  };
}

void bind_options(nb::module_& module) {
  nb::class_<Options>(module, "Options")
      .def(nb::init<>())
      .def("set", [](Options& self, std::string_view name,
                     nb::handle value) { engine::set_option(self, name, option_value(value)); })
      .def("add_functions",
           [](Options& self, const nb::bytes& file) {
             self.operators.functions.emplace_back(file.c_str(), file.size());
           })
      .def("add_callable", [](Options& self, const std::string& name,
                              const nb::callable& function) { self.operators.callables[name] = as_operator(function); })
      .def(
          "calibrate_from",
          [](Options& self, const nb::callable& next_batch) {
            // The engine may copy and drop this function without the GIL, so it owns no Python object: the caller keeps
            // `next_batch` alive, and a Tensor takes the GIL to let go of its array.
            self.calib = NextBatch([next = nb::handle(next_batch), held = std::make_shared<std::optional<Given>>()] {
              const nb::gil_scoped_acquire lock;
              *held = nb::cast<std::optional<Given>>(next());
              return *held ? std::optional(inputs_of(**held)) : std::nullopt;
            });
          },
          nb::keep_alive<1, 2>());
}

void bind_engine(nb::module_& module) {
  nb::class_<TensorInfo>(module, "TensorInfo")
      .def_ro("name", &TensorInfo::name)
      .def_prop_ro("dtype", [](const TensorInfo& self) { return name_of(self.dtype); })
      .def_ro("shape", &TensorInfo::shape)
      .def_ro("dim_names", &TensorInfo::dim_names)
      .def_prop_ro("batch_axis", [](const TensorInfo& self) { return to_string(self.batch_axis); })
      .def_ro("ragged", &TensorInfo::ragged);

  // Bytes come as an array: a `bytes` object would also pass for a path.
  using Source = std::variant<Bytes, fs::path>;
  const auto open = [](const Source& source, const auto& with) {
    const auto* bytes = std::get_if<Bytes>(&source);
    return bytes != nullptr ? with(span_of(*bytes)) : with(std::get<fs::path>(source));
  };
  nb::class_<Engine>(module, "Engine")
      .def_static(
          "build",
          [open](const Source& model, const Options& options) {
            return open(model, [&](const auto& from) { return Engine::build(from, options, python_listener()); });
          },
          Unlocked())
      .def_static(
          "load",
          [open](const Source& file, const Options& options) {
            return open(file, [&](const auto& from) { return Engine::load(from, options, python_listener()); });
          },
          Unlocked())
      .def("save", &Engine::save, Unlocked())
      .def("serialize",
           [](const Engine& self) {
             const std::string bytes = self.serialize();
             return nb::bytes(bytes.data(), bytes.size());
           })
      .def(
          "run",
          [](const Engine& self, const Given& given, bool to_gpu, std::optional<std::uintptr_t> stream) {
            Destination destination{.memory = to_gpu ? Memory::gpu : Memory::host};
            if (stream) destination.stream = std::bit_cast<void*>(*stream);
            const Outputs outputs = self.run_into(inputs_of(given), destination, python_listener());
            return std::vector(outputs.begin(), outputs.end());
          },
          nb::arg(), nb::arg(), nb::arg().none(), Unlocked())
      .def_prop_ro("inputs", &Engine::inputs)
      .def_prop_ro("outputs", &Engine::outputs)
      .def("metadata",
           [](const Engine& self) {
             nb::dict entries;
             for (const auto& [key, value] : self.metadata()) entries[lenient_text(key)] = lenient_text(value);
             return entries;
           })
      .def(
          "report", [](const Engine& self) { return to_json(self.report()); }, Unlocked());
}

void bind_mailbox(nb::module_& module) {
  nb::class_<Mailbox::Ticket>(module, "Ticket").def("cancel", &Mailbox::Ticket::cancel);
  nb::class_<Mailbox::Answer>(module, "Answer")
      .def_ro("number", &Mailbox::Answer::number)
      .def_prop_ro("warnings",
                   [](const Mailbox::Answer& self) {
                     nb::list texts;
                     for (const std::string& warning : self.warnings) texts.append(lenient_text(warning));
                     return texts;
                   })
      .def("outputs", [](const Mailbox::Answer& self) {
        if (self.reply.error) std::rethrow_exception(self.reply.error);
        return std::vector(self.reply.outputs.begin(), self.reply.outputs.end());
      });
  nb::class_<Mailbox>(module, "Mailbox")
      .def(nb::init<>())
      .def(
          "submit",
          [](const Mailbox& self, const Engine& engine, const Given& given, std::int64_t number) {
            return self.submit(engine, inputs_of(given), number);
          },
          Unlocked())
      .def("collect", &Mailbox::collect, Unlocked());
}

void bind_detect(nb::module_& module) {
  nb::class_<Detection>(module, "Detection")
      .def_prop_ro("box",
                   [](const Detection& self) { return std::tuple(self.left, self.top, self.right, self.bottom); })
      .def_ro("score", &Detection::score)
      .def_ro("class_index", &Detection::class_index)
      .def_ro("anchor", &Detection::anchor)
      .def_ro("label", &Detection::label)
      .def_ro("angle", &Detection::angle)
      .def_prop_ro("keypoints",
                   [](const Detection& self) {
                     std::vector<std::tuple<float, float, float>> points(self.keypoints.size());
                     std::ranges::transform(self.keypoints, points.begin(),
                                            [](Keypoint point) { return std::tuple(point.x, point.y, point.score); });
                     return points;
                   })
      .def_prop_ro("mask", [](const Detection& self) {
        return self.mask ? std::optional(std::tuple(self.mask->height, self.mask->width, self.mask->runs))
                         : std::nullopt;
      });
  module.def(
      "detect",
      [](const Engine& engine, const std::vector<Image>& images, const std::string& head, float score, float iou,
         int most, int classes) {
        return detect(engine, images, {head, score, iou, most, classes}, python_listener());
      },
      Unlocked());
}

}  // namespace
}  // namespace anybatch

NB_MODULE(_core, module) {
  nanobind::set_leak_warnings(false);  // Engines that live until the process ends are no leak.
  nanobind::register_exception_translator(anybatch::translate_error);
  module.attr("version") = ANYBATCH_VERSION;
  anybatch::bind_tensor(module);
  anybatch::bind_image(module);
  anybatch::bind_options(module);
  anybatch::bind_engine(module);
  anybatch::bind_mailbox(module);
  anybatch::bind_device_tensors(module);
  anybatch::bind_detect(module);
}
