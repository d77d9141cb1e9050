#include <boost/algorithm/hex.hpp>

#include "app/api/routes.h"
#include "app/web/pages.h"
#include "io/crypto.h"

namespace moraine::api {
namespace {

// The sources, for a Content-Security-Policy, that allow the chat page's own `tag` elements and no others.
std::string hashes_of_elements(std::string_view tag) {
  const std::string open = fmt::format("<{}>", tag);
  const std::string close = fmt::format("</{}>", tag);
  std::string sources;
  std::string_view rest = web::kChatPage;
  for (size_t at = rest.find(open); at != std::string_view::npos; at = rest.find(open)) {
    rest.remove_prefix(at + open.size());
    const std::string_view text = rest.substr(0, rest.find(close));
    rest.remove_prefix(text.size());
    std::vector<uint8_t> digest;
    boost::algorithm::unhex(sha256(text), std::back_inserter(digest));
    sources += fmt::format(" 'sha256-{}'", to_base64(digest));
  }
  return sources;
}

}  // namespace

void send_chat_page(http::Exchange& exchange) {
  // With Trusted Types, only DOMPurify may turn a string into nodes.
  static const std::string policy = fmt::format(
      "default-src 'none'; script-src{}; style-src{}; img-src data:; connect-src 'self'; form-action 'none'; "
      "base-uri 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'; trusted-types dompurify",
      hashes_of_elements("script"), hashes_of_elements("style"));
  exchange.set_header("Content-Security-Policy", policy);
  exchange.set_header("X-DNS-Prefetch-Control", "off");  // Or a browser may look up the hosts of a reply's links.
  exchange.reply(200, "text/html; charset=utf-8", web::kChatPage);
}

void get_chat_page(const Call& call) { send_chat_page(call.exchange); }

}  // namespace moraine::api
