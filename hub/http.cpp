#include "hub/http.h"

#include <curl/curl.h>

#include <array>
#include <cctype>

#include "core/ascii.h"
#include "core/units.h"

namespace moraine::hub {
namespace {

constexpr long kConnectSeconds = 10;
constexpr size_t kLongestBody = 64 * kMiB;

// What libcurl's callbacks fill in.
struct Transfer {
  CURL* handle;
  const Request& request;
  Response response;
  bool begun = false;
  bool stopped = false;
  std::exception_ptr failure;

  bool take_header(std::string_view line) {
    if (line.starts_with("HTTP/")) response.headers.clear();  // Those before were a proxy's, or an interim reply's.
    curl_easy_getinfo(handle, CURLINFO_RESPONSE_CODE, &response.status);
    const size_t colon = line.find(':');
    if (colon == std::string_view::npos) return true;
    const std::string name = ascii::lower(line.substr(0, colon));
    std::string& value = response.headers[name];
    const bool is_list = name == "link" || name == "ratelimit";
    value = (is_list && !value.empty() ? value + "," : "") + std::string(ascii::trim(line.substr(colon + 1)));
    return true;
  }

  bool take_body(std::string_view bytes) {
    if (request.receive && response.succeeded()) {
      if (!std::exchange(begun, true) && request.begin) request.begin(response);
      return request.receive(bytes);
    }
    response.body += bytes;
    if (response.body.size() <= kLongestBody) return true;
    throw Unavailable(fmt::format("{} sent a reply of over {}", response.url.origin, format_bytes(kLongestBody)),
                      false);
  }

  // No exception may pass through libcurl.
  template <bool (Transfer::*take)(std::string_view)>
  static size_t callback(char* bytes, size_t, size_t count, void* self) {
    Transfer& transfer = *static_cast<Transfer*>(self);
    try {
      transfer.stopped = !(transfer.*take)({bytes, count});
    } catch (...) {
      transfer.failure = std::current_exception();
    }
    return transfer.stopped || transfer.failure ? count + 1 : count;
  }

  static int on_progress(void* self, curl_off_t, curl_off_t, curl_off_t, curl_off_t) {
    Transfer& transfer = *static_cast<Transfer*>(self);
    transfer.stopped = transfer.stopped || transfer.request.is_cancelled();
    return transfer.stopped ? 1 : 0;
  }
};

}  // namespace

std::optional<Url> Url::parse(const std::string& reference, const std::string& base) {
  const std::shared_ptr<CURLU> parsed(curl_url(), curl_url_cleanup);
  for (const std::string* text : {&base, &reference}) {
    constexpr unsigned kLenient = CURLU_ALLOW_SPACE | CURLU_URLENCODE;  // as libcurl is with its own redirects
    if (!text->empty() && curl_url_set(parsed.get(), CURLUPART_URL, text->c_str(), kLenient) != CURLUE_OK) {
      return std::nullopt;
    }
  }
  const auto part = [&](CURLUPart which, unsigned flags = 0) {
    char* text = nullptr;
    curl_url_get(parsed.get(), which, &text, flags);
    const std::shared_ptr<char> owner(text, curl_free);
    return std::string(text ? text : "");
  };
  const std::string scheme = part(CURLUPART_SCHEME), port = part(CURLUPART_PORT, CURLU_NO_DEFAULT_PORT);
  if (reference.empty() || (scheme != "http" && scheme != "https")) return std::nullopt;
  return Url{part(CURLUPART_URL),
             fmt::format("{}://{}{}{}", scheme, ascii::lower(part(CURLUPART_HOST)), port.empty() ? "" : ":", port)};
}

std::string url_encode(std::string_view text, std::string_view kept) {
  std::string encoded;
  for (const char c : text) {
    const auto byte = static_cast<unsigned char>(c);
    const bool plain = std::isalnum(byte) != 0 || c == '-' || c == '.' || c == '_' || c == '~';
    encoded += plain || kept.find(c) != std::string_view::npos ? std::string(1, c) : fmt::format("%{:02X}", byte);
  }
  return encoded;
}

std::string Response::header(const std::string& name) const {
  const auto found = headers.find(name);
  return found == headers.end() ? "" : found->second;
}

Http::Http(HttpOptions options) : options_(std::move(options)), handle_(curl_easy_init(), curl_easy_cleanup) {
  if (!handle_) fail(Fault::kInternal, "libcurl cannot start");
}

Response Http::send(const Url& url, const Request& request) {
  curl_slist* list = nullptr;
  for (const std::string& header : request.headers) list = curl_slist_append(list, header.c_str());
  const std::shared_ptr<curl_slist> headers(list, curl_slist_free_all);
  Transfer transfer{handle_.get(), request, {url}};
  std::array<char, CURL_ERROR_SIZE> reason{};

  const auto set = [&](CURLoption option, auto value) { curl_easy_setopt(handle_.get(), option, value); };
  set(CURLOPT_URL, url.text.c_str());
  set(CURLOPT_NOBODY, request.head ? 1L : 0L);
  if (request.post) set(CURLOPT_POSTFIELDS, request.post->c_str());
  set(CURLOPT_HTTPHEADER, list);
  set(CURLOPT_USERAGENT, "moraine");
  set(CURLOPT_NOSIGNAL, 1L);
  set(CURLOPT_BUFFERSIZE, static_cast<long>(512 * kKiB));
  set(CURLOPT_CONNECTTIMEOUT, kConnectSeconds);
  set(CURLOPT_LOW_SPEED_LIMIT, 1L);
  set(CURLOPT_LOW_SPEED_TIME, request.receive ? options_.download_timeout : options_.reply_timeout);
  if (url.origin.starts_with("http:") && !options_.http_proxy.empty()) set(CURLOPT_PROXY, options_.http_proxy.c_str());
  if (options_.is_direct) set(CURLOPT_NOPROXY, "*");
  if (!options_.ca_file.empty()) set(CURLOPT_CAINFO, options_.ca_file.c_str());
  if (!options_.ca_folder.empty()) set(CURLOPT_CAPATH, options_.ca_folder.c_str());
  set(CURLOPT_ERRORBUFFER, reason.data());
  set(CURLOPT_HEADERFUNCTION, &Transfer::callback<&Transfer::take_header>);
  set(CURLOPT_HEADERDATA, &transfer);
  set(CURLOPT_WRITEFUNCTION, &Transfer::callback<&Transfer::take_body>);
  set(CURLOPT_WRITEDATA, &transfer);
  if (request.is_cancelled) {
    set(CURLOPT_XFERINFOFUNCTION, &Transfer::on_progress);
    set(CURLOPT_XFERINFODATA, &transfer);
    set(CURLOPT_NOPROGRESS, 0L);
  }
  const CURLcode code = curl_easy_perform(handle_.get());
  curl_easy_reset(handle_.get());

  answered_ = answered_ || transfer.response.status != 0;
  if (transfer.failure) std::rethrow_exception(transfer.failure);
  if (code == CURLE_OK || transfer.stopped) return std::move(transfer.response);
  // A machine that is offline is told so at once. Only a hub that was there is waited for.
  const bool cut = code == CURLE_GOT_NOTHING || code == CURLE_RECV_ERROR || code == CURLE_SEND_ERROR;
  const bool untrusted = code == CURLE_PEER_FAILED_VERIFICATION || code == CURLE_SSL_CACERT_BADFILE;
  throw Unavailable(
      fmt::format("{} {}: {}{}", transfer.response.status != 0 ? "lost the connection to" : "cannot reach", url.origin,
                  reason[0] != 0 ? reason.data() : curl_easy_strerror(code),
                  untrusted ? "; SSL_CERT_FILE names the certificates to trust" : ""),
      (answered_ || cut) && !untrusted);
}

}  // namespace moraine::hub
