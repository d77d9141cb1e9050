#include "app/http/exchange.h"

#include <algorithm>
#include <boost/beast/http/parser.hpp>
#include <boost/beast/http/string_body.hpp>

#include "app/http/limits.h"
#include "core/ascii.h"
#include "core/error.h"

namespace moraine::http {
namespace {

namespace beast = boost::beast::http;
using Use = MemoryBudget::Use;

std::string decode_path(std::string_view target) { return ascii::percent_decoded(target.substr(0, target.find('?'))); }

HttpError refusal_for(const boost::system::error_code& error) {
  if (error == beast::error::body_limit) {
    return {413, fmt::format("the request body is over the limit of {}", format_bytes(kLongestBody))};
  }
  if (error == beast::error::header_limit) {
    return {431, fmt::format("the request headers are over the limit of {}", format_bytes(kLongestHead))};
  }
  return {400, "malformed HTTP request: " + error.message()};
}

// What a request's head takes as it is parsed, beyond the little that the plan allows each connection.
size_t head_cost(size_t bytes, size_t lines) {
  constexpr size_t kCopies = 4, kBytesPerLine = 128, kAllowed = 12 * kKiB;
  const size_t cost = kCopies * bytes + kBytesPerLine * lines;
  return cost - std::min(cost, kAllowed);
}

}  // namespace

struct Exchange::Parts {
  Socket& socket;
  std::string& buffer;
  Commons& commons;
  MemoryBudget::Lease lease{commons.memory};  // outlives the members that it pays for
  size_t head_bytes = 0;                      // of the lease, besides reserved()
  beast::request_parser<beast::string_body> parser;
  std::string method;
  std::string path;
  beast::fields reply_headers;
  int status = 0;
  bool keep_alive = false;
  bool chunked = false;
  bool complete = false;

  // Feeds the parser until `done()`. `make_room(text)` hears of all input before the parser takes it.
  template <class Done, class MakeRoom>
  void parse(std::chrono::milliseconds allowed, std::string_view what, Done done, MakeRoom make_room) {
    Clock::time_point deadline = Clock::now() + allowed;
    const auto announce = [&](size_t from) {
      const Clock::time_point before = Clock::now();
      make_room(std::string_view(buffer).substr(from));
      deadline += Clock::now() - before;  // A wait for memory is not the client's doing.
    };
    announce(0);
    for (size_t parsed = 0;;) {
      boost::system::error_code error;
      if (!done() && parsed < buffer.size()) parsed += parser.put(boost::asio::buffer(buffer) + parsed, error);
      if (error && error != beast::error::need_more) throw refusal_for(error);
      if (!done() && !error && parsed < buffer.size()) continue;
      buffer.erase(0, std::exchange(parsed, 0));
      if (done()) return;
      // Beast does not bound the lines of a chunked body.
      if (buffer.size() > kLongestHead) throw refusal_for(beast::error::header_limit);
      const size_t old_size = buffer.size();
      if (!socket.receive(buffer, deadline)) {
        throw HttpError(408, fmt::format("the request's {} did not arrive within {} s", what,
                                         static_cast<double>(allowed.count()) / 1000));
      }
      announce(old_size);
    }
  }

  bool is_http_1_1() const { return !method.empty() && parser.get().version() >= 11; }

  std::string reply_head(int reply_status, std::string_view content_type, bool delimited) {
    status = reply_status;
    // Where an unread body ends is unknown, and so is where the next request starts.
    keep_alive = delimited && !method.empty() && parser.is_done() && parser.keep_alive() && !commons.draining;
    reply_headers.set(beast::field::connection, keep_alive ? "keep-alive" : "close");
    if (!content_type.empty()) reply_headers.set(beast::field::content_type, content_type);
    const beast::fields::writer writer(reply_headers, 11, status);
    std::string head;
    for (const auto piece : writer.get()) head.append(static_cast<const char*>(piece.data()), piece.size());
    return head;
  }
};

Exchange::Exchange(Socket& socket, std::string& buffer, Commons& commons) : parts_(new Parts{socket, buffer, commons}) {
  parts_->parser.header_limit(kLongestHead);
  parts_->parser.body_limit(kLongestBody);
}

Exchange::~Exchange() = default;

void Exchange::read_head() {
  auto& parser = parts_->parser;
  size_t bytes = 0, lines = 0;
  const auto make_room = [&](std::string_view arrived) {
    arrived = arrived.substr(0, arrived.find("\r\n\r\n"));
    bytes += arrived.size();
    lines += std::ranges::count(arrived, '\n');
    const size_t cost = head_cost(bytes, lines);
    if (cost == parts_->head_bytes) return;
    reserve(cost - parts_->head_bytes, Use::kStart);
    parts_->head_bytes = cost;
  };
  try {
    parts_->parse(parts_->socket.timeouts().head, "headers", [&] { return parser.is_header_done(); }, make_room);
  } catch (const HttpError&) {
    parts_->path = decode_path(parser.get().target());
    throw;
  }
  parts_->path = decode_path(parser.get().target());
  if (header("transfer-encoding") && !parser.chunked()) throw refusal_for(beast::error::bad_transfer_encoding);
  parts_->method = parser.get().method_string();
  if (parts_->commons.draining) throw ShuttingDown();
}

std::string Exchange::query(std::string_view name) const {
  const std::string_view target = parts_->parser.get().target();
  const size_t mark = target.find('?');
  for (const std::string_view pair : ascii::split(mark == std::string_view::npos ? "" : target.substr(mark + 1), '&')) {
    if (!pair.starts_with(fmt::format("{}=", name))) continue;
    std::string value(pair.substr(name.size() + 1));
    std::ranges::replace(value, '+', ' ');
    return ascii::percent_decoded(value);
  }
  return {};
}

const std::string& Exchange::method() const { return parts_->method; }

const std::string& Exchange::path() const { return parts_->path; }

std::optional<std::string_view> Exchange::header(std::string_view name) const {
  const auto& request = parts_->parser.get();
  const auto found = request.find(name);
  if (found == request.end()) return std::nullopt;
  return found->value();
}

std::string Exchange::read_body() {
  auto& parser = parts_->parser;
  if (const auto encoding = header("content-encoding"); encoding && ascii::lower(*encoding) != "identity") {
    throw HttpError(415, fmt::format("Content-Encoding {} is not supported", quote(*encoding)));
  }
  reserve(parser.content_length().value_or(0), Use::kBody);
  if (!parser.is_done() && parts_->is_http_1_1() && ascii::lower(header("expect").value_or("")) == "100-continue") {
    parts_->socket.send("HTTP/1.1 100 Continue\r\n\r\n");
  }
  // A chunked body is either short or gets room for the longest, since many that grew by steps would block each other.
  std::string& body = parser.get().body();
  const auto make_room = [&](std::string_view text) {
    constexpr size_t kShort = 24 * kKiB;
    const size_t needed = std::min<size_t>(body.size() + text.size(), kLongestBody);
    if (!parser.chunked() || needed <= reserved()) return;
    const size_t longest = std::min<size_t>(kLongestBody, budget().largest(Use::kBody) - parts_->head_bytes);
    reserve(needed <= kShort ? kShort : std::max(needed, longest), Use::kBody);
    body.reserve(reserved());
  };
  parts_->parse(parts_->socket.timeouts().body, "body", [&] { return parser.is_done(); }, make_room);
  reserve(body.size(), Use::kBody);
  return std::move(body);
}

const MemoryBudget& Exchange::budget() const { return parts_->commons.memory; }

size_t Exchange::reserved() const { return parts_->lease.bytes() - parts_->head_bytes; }

bool Exchange::try_reserve(size_t bytes, Use use) { return parts_->lease.try_resize(parts_->head_bytes + bytes, use); }

bool Exchange::reserve_by(Clock::time_point deadline, size_t bytes, Use use) {
  if (try_reserve(bytes, use)) return true;
  const size_t total = parts_->head_bytes + bytes;
  if (const size_t largest = budget().largest(use); total > largest) throw TooLarge(total, largest);
  MemoryBudget::Lease& lease = parts_->lease;
  const Wakeup answered;
  lease.ask(total, use, [&answered] { answered.set(); });
  try {
    wait(answered, deadline);
  } catch (...) {
    lease.stop_asking();
    throw;
  }
  const MemoryBudget::Answer answer = lease.stop_asking();
  if (answer == MemoryBudget::Answer::kRefused) throw Crowded();
  return answer == MemoryBudget::Answer::kGranted;
}

void Exchange::reserve(size_t bytes, Use use) {
  if (!reserve_by(Clock::now() + parts_->socket.timeouts().memory, bytes, use)) throw Crowded();
}

void Exchange::set_header(std::string_view name, std::string_view value) { parts_->reply_headers.set(name, value); }

void Exchange::reply(int status, std::string_view content_type, std::string_view body) {
  if (status != 204) set_header("Content-Length", std::to_string(body.size()));
  std::string message = parts_->reply_head(status, content_type, true);
  if (method() != "HEAD") message += body;
  parts_->socket.send(message);
  parts_->complete = true;
}

void Exchange::begin_stream(std::string_view content_type) {
  parts_->chunked = parts_->is_http_1_1();
  if (parts_->chunked) set_header("Transfer-Encoding", "chunked");
  set_header("Cache-Control", "no-cache");
  set_header("X-Accel-Buffering", "no");  // nginx would hold the parts back
  parts_->socket.send(parts_->reply_head(200, content_type, parts_->chunked));
}

void Exchange::write(std::string_view part, const std::function<void()>& on_stall) {
  if (part.empty()) return;  // An empty chunk would end the stream.
  parts_->socket.send(parts_->chunked ? fmt::format("{:x}\r\n{}\r\n", part.size(), part) : std::string(part), on_stall);
}

void Exchange::end_stream() {
  if (parts_->chunked) parts_->socket.send("0\r\n\r\n");
  parts_->complete = true;
}

bool Exchange::wait(const Wakeup& wakeup, Clock::time_point deadline) { return parts_->socket.wait(wakeup, deadline); }

void Exchange::check() const { parts_->socket.check(); }

int Exchange::status() const { return parts_->status; }

bool Exchange::keeps_alive() const { return parts_->complete && parts_->keep_alive; }

}  // namespace moraine::http
