#include "server/transport/grpc.hpp"

#include <nghttp2/nghttp2.h>

#include <algorithm>
#include <array>
#include <map>
#include <memory>
#include <optional>

#include "server/protocol/compression.hpp"

namespace anybatch::server {
namespace {

/// Before each message: whether it is compressed, and its length in four big-endian bytes.
constexpr std::size_t prefix_bytes = 5;

std::string with_prefix(std::string message) {
  std::string prefix(prefix_bytes, 0);
  for (std::size_t i = 1; i < prefix_bytes; ++i) prefix[i] = static_cast<char>(message.size() >> (32 - 8 * i));
  return std::move(message.insert(0, prefix));
}

std::size_t length_in(std::string_view prefix) {
  std::size_t length = 0;
  for (const unsigned char byte : prefix.substr(1)) length = length << 8 | byte;
  return length;
}

std::string percent_encoded(std::string_view text) {
  std::string encoded;
  for (const unsigned char c : text) {
    encoded += c < ' ' || c > '~' || c == '%' ? fmt::format("%{:02X}", c) : std::string(1, c);
  }
  return encoded;
}

std::string_view text_of(const uint8_t* bytes, size_t size) { return {reinterpret_cast<const char*>(bytes), size}; }

nghttp2_nv header(std::string_view name, std::string_view value) {
  const auto bytes = [](std::string_view text) { return reinterpret_cast<uint8_t*>(const_cast<char*>(text.data())); };
  return {bytes(name), bytes(value), name.size(), value.size(), NGHTTP2_NV_FLAG_NONE};
}

/// One message and its reply. From its start until it is done, only a worker touches more than the flags.
struct Exchange {
  std::string prefix;
  std::string message;
  std::string reply;
  std::optional<Refusal> refusal;
  Lease lease;
  std::atomic<bool> is_done = false;
  std::atomic<bool> is_cancelled = false;

  bool is_whole() const { return prefix.size() == prefix_bytes && message.size() == length_in(prefix); }

  /// Takes its own bytes off the front of `data`.
  void receive(std::string_view& data) {
    const bool in_prefix = prefix.size() < prefix_bytes;
    const std::string_view part =
        data.substr(0, in_prefix ? prefix_bytes - prefix.size() : length_in(prefix) - message.size());
    lease.take(std::ssize(part) + (prefix.empty() ? sizeof(Exchange) : 0));
    (in_prefix ? prefix : message) += part;
    data.remove_prefix(part.size());
    if (prefix.size() == prefix_bytes && length_in(prefix) > limits::body_bytes) throw body_too_large();
  }

  void answer(const GrpcMethod& method, std::string_view encoding) {
    try {
      const std::string plain = decompressed(std::move(message), prefix.front() != 0 ? encoding : "", lease);
      reply = with_prefix(method.answer(plain, {lease, [this] { return is_cancelled.load(); }}));
      lease.take(std::ssize(reply));
    } catch (...) {
      refusal = refusal_for(std::current_exception());
    }
    is_done = true;
  }
};

/// A stream of HTTP/2.
struct Call {
  std::string path;
  std::string encoding;
  GrpcMethod method;
  std::shared_ptr<Exchange> arriving;
  std::deque<std::shared_ptr<Exchange>> waiting;
  std::deque<std::shared_ptr<Exchange>> started;
  std::size_t sent = 0;  ///< Of the first reply.
  bool takes_more = true;
  bool has_begun_reply = false;
  std::optional<Refusal> refusal;  ///< Follows the replies.

  void end_with(Refusal cause) {
    refusal = std::move(cause);
    takes_more = false;
    arriving.reset();
  }

  void cancel() {
    for (const auto& exchange : started) exchange->is_cancelled = true;
    started.clear();
    waiting.clear();
  }

  bool is_over() const { return !takes_more && waiting.empty() && started.empty(); }
  bool has_output() const { return is_over() || (!started.empty() && started.front()->is_done); }
  /// Whether it waits for the client to send, or to read.
  bool awaits_client() const { return arriving || (takes_more && !method.is_stream) || has_output(); }
};

class Session {
 public:
  Session(const Connection& connection, const GrpcRouter& router, Workers& workers)
      : connection_(connection), router_(router), workers_(workers), session_(open(), nghttp2_session_del) {
    constexpr int window = 16 << 20;
    const std::array<nghttp2_settings_entry, 3> settings = {
        {{NGHTTP2_SETTINGS_MAX_CONCURRENT_STREAMS, limits::calls_per_connection},
         {NGHTTP2_SETTINGS_INITIAL_WINDOW_SIZE, window},
         {NGHTTP2_SETTINGS_MAX_FRAME_SIZE, 1 << 20}}};
    nghttp2_submit_settings(session(), NGHTTP2_FLAG_NONE, settings.data(), settings.size());
    nghttp2_session_set_local_window_size(session(), NGHTTP2_FLAG_NONE, 0, window);
  }

  ~Session() {
    for (auto& [id, call] : calls_) call.cancel();
  }

  void run() {
    while (nghttp2_session_want_read(session()) != 0 || nghttp2_session_want_write(session()) != 0) {
      const bool is_in_time = receive();
      shared_->has_replies.clear();
      if (stopping().is_set() && !std::exchange(is_stopping_, true)) say_goodbye();
      if (is_in_time) {
        for (auto& [id, call] : calls_) advance(id, call);
      } else {
        nghttp2_session_terminate_session(session(), NGHTTP2_NO_ERROR);
      }
      flush();
      if (!is_in_time) return;
    }
    connection_.drain();
  }

 private:
  /// Outlives the session while workers do.
  struct Shared {
    Event has_replies;
    std::atomic<int> running = 0;
  };

  nghttp2_session* session() const { return session_.get(); }

  /// No exception may pass through the library.
  template <class Work>
  static int on_call(void* self, int32_t id, const Work& work) {
    Session& session = *static_cast<Session*>(self);
    const auto found = session.calls_.find(id);
    if (found == session.calls_.end()) return 0;
    try {
      work(session, found->second);
    } catch (...) {
      found->second.end_with(refusal_for(std::current_exception()));
    }
    return 0;
  }

  nghttp2_session* open() {
    using Frame = const nghttp2_frame*;
    nghttp2_session_callbacks* callbacks = nullptr;
    if (nghttp2_session_callbacks_new(&callbacks) != 0) throw std::bad_alloc();
    nghttp2_session_callbacks_set_on_begin_headers_callback(callbacks, [](nghttp2_session*, Frame frame, void* self) {
      static_cast<Session*>(self)->calls_.try_emplace(frame->hd.stream_id);
      return 0;
    });
    nghttp2_session_callbacks_set_on_header_callback(
        callbacks, [](nghttp2_session*, Frame frame, const uint8_t* name, size_t name_size, const uint8_t* value,
                      size_t value_size, uint8_t, void* self) {
          return on_call(self, frame->hd.stream_id, [&](Session&, Call& call) {
            const std::string_view key = text_of(name, name_size);
            if (key == ":path") call.path = text_of(value, value_size);
            if (key == "grpc-encoding") call.encoding = text_of(value, value_size);
          });
        });
    nghttp2_session_callbacks_set_on_frame_recv_callback(callbacks, [](nghttp2_session*, Frame frame, void* self) {
      return on_call(self, frame->hd.stream_id, [&](Session& session, Call& call) { session.on_frame(*frame, call); });
    });
    nghttp2_session_callbacks_set_on_data_chunk_recv_callback(
        callbacks, [](nghttp2_session*, uint8_t, int32_t id, const uint8_t* data, size_t size, void* self) {
          return on_call(self, id, [&](Session& session, Call& call) { session.on_data(text_of(data, size), call); });
        });
    nghttp2_session_callbacks_set_on_frame_send_callback(callbacks, [](nghttp2_session* session, Frame frame, void*) {
      // The call has ended, so a client that is still sending should stop.
      const bool is_last = frame->hd.type == NGHTTP2_HEADERS && (frame->hd.flags & NGHTTP2_FLAG_END_STREAM) != 0;
      if (!is_last || nghttp2_session_get_stream_remote_close(session, frame->hd.stream_id) != 0) return 0;
      return nghttp2_submit_rst_stream(session, NGHTTP2_FLAG_NONE, frame->hd.stream_id, NGHTTP2_NO_ERROR);
    });
    nghttp2_session_callbacks_set_on_stream_close_callback(
        callbacks, [](nghttp2_session*, int32_t id, uint32_t, void* self) {
          if (auto closed = static_cast<Session*>(self)->calls_.extract(id)) closed.mapped().cancel();
          return 0;
        });
    nghttp2_session* opened = nullptr;
    const int failure = nghttp2_session_server_new(&opened, callbacks, this);
    nghttp2_session_callbacks_del(callbacks);
    if (failure != 0) throw std::bad_alloc();
    return opened;
  }

  void on_frame(const nghttp2_frame& frame, Call& call) {
    if (frame.hd.type != NGHTTP2_HEADERS && frame.hd.type != NGHTTP2_DATA) return;
    if (call.takes_more && !call.method.answer) call.method = router_(call.path);
    if ((frame.hd.flags & NGHTTP2_FLAG_END_STREAM) == 0 || !call.takes_more) return;
    if (call.arriving || !call.method.is_stream) throw Refusal(status::malformed, "the message is cut short");
    call.takes_more = false;
  }

  void on_data(std::string_view data, Call& call) {
    patience_.earn(data.size());
    while (call.takes_more && !data.empty()) {
      if (!call.arriving) call.arriving = std::make_shared<Exchange>();
      call.arriving->receive(data);
      if (!call.arriving->is_whole()) continue;
      call.waiting.push_back(std::move(call.arriving));
      call.takes_more = call.method.is_stream;
      end_if_stopping(call);
    }
  }

  /// Waits for the client, a worker or the server's stop. False if the client has had its time.
  bool receive() {
    if (shared_->running >= limits::calls_per_connection) {
      wait_for(shared_->has_replies);
      patience_ = {};
      return true;
    }
    const bool was_owed = is_owed();
    const std::array<const Event*, 2> events = {&shared_->has_replies, &stopping()};
    if (connection_.wait(deadline(), std::span(events).first(is_stopping_ ? 1 : 2))) {
      const std::string_view data = connection_.read(buffer_);
      const auto* bytes = reinterpret_cast<const uint8_t*>(data.data());
      if (nghttp2_session_mem_recv(session(), bytes, data.size()) < 0) throw Disconnected();
    }
    if (!was_owed) patience_ = {};
    const auto is_at_work = [](const auto& entry) {
      return !entry.second.waiting.empty() || !entry.second.started.empty();
    };
    if (std::ranges::any_of(calls_, is_at_work)) last_work_ = Clock::now();
    return Clock::now() < deadline();
  }

  /// Whether the client has yet to acknowledge the settings, or to finish sending or reading a message.
  bool is_owed() const {
    return nghttp2_session_get_local_settings(session(), NGHTTP2_SETTINGS_MAX_CONCURRENT_STREAMS) !=
               limits::calls_per_connection ||
           std::ranges::any_of(calls_, [](const auto& entry) { return entry.second.awaits_client(); });
  }

  Clock::time_point deadline() const { return is_owed() ? patience_.deadline() : last_work_ + limits::idle; }

  void say_goodbye() {
    nghttp2_submit_goaway(session(), NGHTTP2_FLAG_NONE, nghttp2_session_get_last_proc_stream_id(session()),
                          NGHTTP2_NO_ERROR, nullptr, 0);
    for (auto& [id, call] : calls_) end_if_stopping(call);
  }

  void end_if_stopping(Call& call) const {
    if (!is_stopping_ || !call.takes_more || !call.method.is_stream || call.arriving) return;
    call.end_with({status::unavailable, "the server is stopping"});
  }

  /// Starts the messages that have arrived, and offers the replies that are done.
  void advance(int32_t id, Call& call) {
    for (; !call.waiting.empty() && shared_->running < limits::calls_per_connection; call.waiting.pop_front()) {
      start(call, call.started.emplace_back(call.waiting.front()));
    }
    if (!call.has_output()) return;
    if (std::exchange(call.has_begun_reply, true)) {
      nghttp2_session_resume_data(session(), id);
      return;
    }
    const std::array headers = {header(":status", "200"), header("content-type", "application/grpc"),
                                header("grpc-accept-encoding", "identity,deflate,gzip")};
    const nghttp2_data_provider provider{.read_callback = [](nghttp2_session*, int32_t id, uint8_t* into, size_t room,
                                                             uint32_t* flags, nghttp2_data_source*, void* self) {
      return static_cast<Session*>(self)->give(id, {reinterpret_cast<char*>(into), room}, *flags);
    }};
    nghttp2_submit_response(session(), id, headers.data(), headers.size(), &provider);
  }

  void start(const Call& call, const std::shared_ptr<Exchange>& exchange) {
    ++shared_->running;
    const bool has_started = workers_.try_start([exchange, shared = shared_, method = call.method, as = call.encoding] {
      exchange->answer(method, as);
      --shared->running;
      shared->has_replies.set();
    });
    if (has_started) return;
    --shared_->running;
    exchange->refusal.emplace(status::unavailable, fmt::format("the server has {} calls", limits::calls),
                              "try again later");
    exchange->is_done = true;
  }

  /// Fills a DATA frame, or ends the call with its status.
  ssize_t give(int32_t id, std::span<char> into, uint32_t& flags) {
    Call& call = calls_.at(id);
    if (!call.has_output()) return NGHTTP2_ERR_DEFERRED;
    if (!call.is_over() && call.started.front()->refusal) {
      call.end_with(*call.started.front()->refusal);
      call.cancel();
    }
    if (call.is_over()) {
      const std::string code = std::to_string(call.refusal ? call.refusal->status().grpc : 0);
      const std::string message = call.refusal ? percent_encoded(call.refusal->what()) : "";
      const std::array trailers = {header("grpc-status", code), header("grpc-message", message)};
      flags |= NGHTTP2_DATA_FLAG_EOF | NGHTTP2_DATA_FLAG_NO_END_STREAM;
      return nghttp2_submit_trailer(session(), id, trailers.data(), call.refusal ? 2 : 1);
    }
    const std::string& reply = call.started.front()->reply;
    const std::size_t count = reply.copy(into.data(), into.size(), call.sent);
    patience_.earn(count);
    if ((call.sent += count) == reply.size()) {
      call.started.pop_front();
      call.sent = 0;
    }
    return static_cast<ssize_t>(count);
  }

  void flush() {
    std::string frames;
    const uint8_t* bytes = nullptr;
    for (ssize_t count = 0; (count = nghttp2_session_mem_send(session(), &bytes)) != 0;) {
      if (count < 0) throw Disconnected();
      frames.append(reinterpret_cast<const char*>(bytes), count);
      if (frames.size() >= buffer_.size()) connection_.write(std::exchange(frames, {}));
    }
    connection_.write(frames);
  }

  const Connection& connection_;
  const GrpcRouter& router_;
  Workers& workers_;
  std::shared_ptr<Shared> shared_ = std::make_shared<Shared>();
  std::map<int32_t, Call> calls_;
  std::vector<char> buffer_ = std::vector<char>(1 << 18);
  Patience patience_;
  Clock::time_point last_work_ = Clock::now();
  bool is_stopping_ = false;
  std::unique_ptr<nghttp2_session, decltype(&nghttp2_session_del)> session_;
};

}  // namespace

void serve_grpc(const Connection& connection, const GrpcRouter& router, Workers& workers) {
  Session(connection, router, workers).run();
}

}  // namespace anybatch::server
