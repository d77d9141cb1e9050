#include "app/http/client.h"

#include <netdb.h>
#include <sys/socket.h>

#include <array>
#include <boost/beast/http/parser.hpp>
#include <boost/beast/http/string_body.hpp>
#include <memory>

#include "app/wakeup.h"
#include "core/error.h"
#include "core/units.h"

namespace moraine::http {
namespace {

struct Address {
  std::string authority;
  std::string host;
  std::string port = "80";
  std::string prefix;  // of paths
};

Address parse_url(std::string_view url) {
  constexpr std::string_view kScheme = "http://";
  std::string_view rest = url.starts_with(kScheme) ? url.substr(kScheme.size()) : url;
  const auto is_odd = [](unsigned char c) { return c <= ' ' || c > '~' || c == '@' || c == '?' || c == '#'; };
  if (rest.empty() || rest.starts_with('/') || rest.find("://") != std::string_view::npos ||
      std::ranges::any_of(rest, is_odd)) {
    bad_input("the URL is {}; expected http://HOST:PORT", quote(url));
  }
  if (rest.ends_with('/')) rest.remove_suffix(1);
  if (rest.ends_with("/v1")) rest.remove_suffix(3);
  Address address{std::string(rest.substr(0, rest.find('/')))};
  address.prefix = rest.substr(address.authority.size());
  const size_t colon = address.authority.ends_with(']') ? std::string::npos : address.authority.rfind(':');
  address.host = address.authority.substr(0, colon);
  if (colon != std::string::npos) address.port = address.authority.substr(colon + 1);
  if (address.host.starts_with('[') && address.host.ends_with(']'))
    address.host = address.host.substr(1, address.host.size() - 2);
  return address;
}

Descriptor connect_to(const Address& address) {
  const addrinfo hints{.ai_flags = AI_NUMERICSERV, .ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  if (const int error = getaddrinfo(address.host.c_str(), address.port.c_str(), &hints, &found); error != 0) {
    bad_input("cannot look up {}: {}", quote(address.authority), gai_strerror(error));
  }
  const std::unique_ptr<addrinfo, void (*)(addrinfo*)> owner(found, freeaddrinfo);
  int cause = 0;
  for (const addrinfo* each = found; each != nullptr; each = each->ai_next) {
    Descriptor socket(::socket(each->ai_family, SOCK_STREAM | SOCK_CLOEXEC, 0));
    const timeval limit{.tv_sec = 10};
    setsockopt(socket.get(), SOL_SOCKET, SO_SNDTIMEO, &limit, sizeof limit);
    if (connect(socket.get(), each->ai_addr, each->ai_addrlen) == 0) return socket;
    cause = errno == EINPROGRESS ? ETIMEDOUT : errno;
  }
  fail(Fault::kInternal, "cannot connect to {}: {}", quote(address.authority), system_message(cause));
}

}  // namespace

Response post_json(std::string_view url, std::string_view path, std::string_view api_key, std::string_view body,
                   std::chrono::seconds patience) {
  namespace beast = boost::beast;
  const Address address = parse_url(url);
  const Descriptor socket = connect_to(address);
  const std::string request = fmt::format(
      "POST {}{} HTTP/1.1\r\nHost: {}\r\n{}Content-Type: application/json\r\nContent-Length: {}\r\nConnection: "
      "close\r\n\r\n{}",
      address.prefix, path, address.authority,
      api_key.empty() ? "" : fmt::format("Authorization: Bearer {}\r\n", api_key), body.size(), body);
  if (send(socket.get(), request.data(), request.size(), MSG_NOSIGNAL) != std::ssize(request)) {
    fail(Fault::kInternal, "cannot send to {}: {}", quote(address.authority), system_message(errno));
  }

  beast::http::response_parser<beast::http::string_body> parser;
  parser.eager(true);
  parser.body_limit(64 * kMiB);
  const Clock::time_point deadline = Clock::now() + patience;
  std::string unread;
  for (beast::error_code error; !parser.is_done();) {
    std::array watched = {pollfd{socket.get(), POLLIN, 0}};
    if (!wait_for_any(watched, deadline))
      fail(Fault::kInternal, "{} did not answer within {} s", quote(address.authority), patience.count());
    std::array<char, 65536> piece{};
    const ssize_t received = recv(socket.get(), piece.data(), piece.size(), 0);
    if (received <= 0)
      fail(Fault::kInternal, "{} closed the connection before its reply was whole", quote(address.authority));
    unread.append(piece.data(), received);
    unread.erase(0, parser.put(boost::asio::buffer(unread), error));
    if (error && error != beast::http::error::need_more) {
      fail(Fault::kInternal, "the reply of {} cannot be read: {}", quote(address.authority), error.message());
    }
  }
  return {static_cast<int>(parser.get().result_int()), std::move(parser.get().body())};
}

}  // namespace moraine::http
