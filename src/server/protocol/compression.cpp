#include "server/protocol/compression.hpp"

#include <zlib.h>

#include <array>
#include <memory>

namespace anybatch::server {

std::string decompressed(std::string body, std::string_view encoding, Lease& lease) {
  if (encoding.empty() || encoding == "identity") return body;
  if (encoding != "gzip" && encoding != "deflate") {
    throw Refusal(status::unknown_encoding, fmt::format("the encoding '{}' is unknown", encoding),
                  "use gzip, deflate or none");
  }
  constexpr int either_header = 32;
  z_stream stream{.next_in = reinterpret_cast<Bytef*>(body.data()), .avail_in = static_cast<uInt>(body.size())};
  if (inflateInit2(&stream, MAX_WBITS + either_header) != Z_OK) throw std::bad_alloc();
  const std::unique_ptr<z_stream, decltype(&inflateEnd)> cleanup(&stream, inflateEnd);
  std::string plain;
  std::array<char, 1 << 16> piece{};
  for (int state = Z_OK; state != Z_STREAM_END || stream.avail_in > 0;) {
    if (state == Z_STREAM_END) inflateReset(&stream);  // A gzip file may be several in a row.
    stream.next_out = reinterpret_cast<Bytef*>(piece.data());
    stream.avail_out = piece.size();
    state = inflate(&stream, Z_NO_FLUSH);
    if (state != Z_OK && state != Z_STREAM_END) {
      throw Refusal(status::malformed, fmt::format("the request's {} data is damaged or cut short", encoding));
    }
    const std::int64_t count = std::ssize(piece) - stream.avail_out;
    if (std::ssize(plain) + count > limits::body_bytes) throw body_too_large();
    lease.take(count);
    plain.append(piece.data(), count);
  }
  return plain;
}

}  // namespace anybatch::server
