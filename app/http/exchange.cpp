#include "app/http/exchange.h"

#include <boost/beast/http/parser.hpp>
#include <boost/beast/http/string_body.hpp>

#include "app/http/limits.h"
#include "core/ascii.h"
#include "core/error.h"

namespace moraine::http {
namespace {

namespace beast = boost::beast::http;

std::string decode_path(std::string_view target) { return ascii::percent_decoded(target.substr(0, target.find('?'))); }

Refusal refusal_for(const boost::system::error_code& error) {
  if (error == beast::error::body_limit) {
    return {413, fmt::format("the request body is over the limit of {}", format_bytes(kLongestBody))};
  }
  if (error == beast::error::header_limit) {
    return {431, fmt::format("the request headers are over the limit of {}", format_bytes(kLongestHead))};
  }
  return {400, "malformed HTTP request: " + error.message()};
}

}  // namespace

struct Exchange::Parts {
  Socket& socket;
  std::string& buffer;
  beast::request_parser<beast::string_body> parser;
  std::string method;
  std::string path;
  beast::fields reply_headers;
  int status = 0;
  bool keep_alive = false;
  bool chunked = false;
  bool complete = false;

  // Feeds the parser until `done()`.
  template <class Done>
  void parse(std::chrono::milliseconds allowed, std::string_view what, Done done) {
    const Clock::time_point deadline = Clock::now() + allowed;
    for (size_t parsed = 0;;) {
      boost::system::error_code error;
      if (!done() && parsed < buffer.size()) parsed += parser.put(boost::asio::buffer(buffer) + parsed, error);
      if (error && error != beast::error::need_more) throw refusal_for(error);
      if (!done() && !error && parsed < buffer.size()) continue;
      buffer.erase(0, std::exchange(parsed, 0));
      if (done()) return;
      // Beast does not bound the lines of a chunked body.
      if (buffer.size() > kLongestHead) throw refusal_for(beast::error::header_limit);
      if (!socket.receive(buffer, deadline)) {
        throw Refusal(408, fmt::format("the request's {} did not arrive within {} s", what,
                                       static_cast<double>(allowed.count()) / 1000));
      }
    }
  }

  bool is_http_1_1() const { return !method.empty() && parser.get().version() >= 11; }

  std::string reply_head(int reply_status, std::string_view content_type, bool delimited) {
    status = reply_status;
    // Where an unread body ends is unknown, and so is where the next request starts.
    keep_alive = delimited && !method.empty() && parser.is_done() && parser.keep_alive();
    reply_headers.set(beast::field::connection, keep_alive ? "keep-alive" : "close");
    if (!content_type.empty()) reply_headers.set(beast::field::content_type, content_type);
    const beast::fields::writer writer(reply_headers, 11, status);
    std::string head;
    for (const auto piece : writer.get()) head.append(static_cast<const char*>(piece.data()), piece.size());
    return head;
  }
};

Exchange::Exchange(Socket& socket, std::string& buffer) : parts_(new Parts{socket, buffer}) {
  parts_->parser.header_limit(kLongestHead);
  parts_->parser.body_limit(kLongestBody);
}

Exchange::~Exchange() = default;

void Exchange::read_head() {
  auto& parser = parts_->parser;
  try {
    parts_->parse(parts_->socket.timeouts().head, "headers", [&] { return parser.is_header_done(); });
  } catch (const Refusal&) {
    parts_->path = decode_path(parser.get().target());
    throw;
  }
  parts_->path = decode_path(parser.get().target());
  if (header("transfer-encoding") && !parser.chunked()) throw refusal_for(beast::error::bad_transfer_encoding);
  parts_->method = parser.get().method_string();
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
    throw Refusal(415, fmt::format("Content-Encoding {} is not supported", quote(*encoding)));
  }
  if (!parser.is_done() && parts_->is_http_1_1() && ascii::lower(header("expect").value_or("")) == "100-continue") {
    parts_->socket.send("HTTP/1.1 100 Continue\r\n\r\n");
  }
  parts_->parse(parts_->socket.timeouts().body, "body", [&] { return parser.is_done(); });
  return std::move(parser.get().body());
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

void Exchange::write(std::string_view part) {
  if (part.empty()) return;  // An empty chunk would end the stream.
  parts_->socket.send(parts_->chunked ? fmt::format("{:x}\r\n{}\r\n", part.size(), part) : std::string(part));
}

void Exchange::end_stream() {
  if (parts_->chunked) parts_->socket.send("0\r\n\r\n");
  parts_->complete = true;
}

bool Exchange::wait(const Wakeup& wakeup, Clock::time_point deadline) { return parts_->socket.wait(wakeup, deadline); }

int Exchange::status() const { return parts_->status; }

bool Exchange::keeps_alive() const { return parts_->complete && parts_->keep_alive; }

}  // namespace moraine::http
