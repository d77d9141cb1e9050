#include <gmock/gmock.h>

#include <cstdlib>
#include <random>

#include "core/units.h"
#include "io/config/config_file.h"
#include "io/config/config_units.h"
#include "tests/support/errors.h"
#include "tests/support/paths.h"

namespace moraine::config_test {
namespace {

using test::IsRefused;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;
using testing::Optional;

Size bytes(uint64_t count) { return {.kind = Size::Kind::kBytes, .bytes = count}; }

// Sets or unsets a variable for one scope.
class Environment {
 public:
  Environment(const char* name, const char* value) : name_(name) {
    if (const char* old = std::getenv(name)) old_ = old;
    set(value);
  }
  ~Environment() { set(old_ ? old_->c_str() : nullptr); }

 private:
  void set(const char* value) const { value ? setenv(name_, value, 1) : unsetenv(name_); }

  const char* name_;
  std::optional<std::string> old_;
};

class ConfigTest : public testing::Test {
 protected:
  Config from_file(std::string_view text, const std::vector<std::string>& settings = {}) const {
    return load_config(folder_.write("moraine.toml", text), settings);
  }
  auto reading(std::string text) const {
    return [this, text = std::move(text)] { from_file(text); };
  }
  static Config with(const std::string& setting) { return load_config({}, {setting}); }

  test::TempDir folder_;
};

TEST(SizeTest, ReadsEverySpelling) {
  EXPECT_EQ(parse_size("AUTO"), Size{});
  EXPECT_EQ(parse_size("0"), bytes(0));
  EXPECT_EQ(parse_size("100 B"), bytes(100));
  EXPECT_EQ(parse_size("512MiB"), bytes(512 * kMiB));
  EXPECT_EQ(parse_size(" 1.5 GB "), bytes(1'500'000'000));
  EXPECT_EQ(parse_size("0.1gb"), bytes(100'000'000));
  EXPECT_EQ(parse_size("2k"), bytes(2048));
  EXPECT_EQ(parse_size("2kB"), bytes(2000));
  EXPECT_EQ(parse_size(".5T"), bytes(512 * kGiB));
  EXPECT_EQ(parse_size("40%")->resolve(1000), 400);
  EXPECT_EQ(parse_size("12.5 %")->resolve(800), 100);
}

TEST(SizeTest, RefusesWhatIsNotASize) {
  for (const char* text : {"", ".", "GB", "-1", "1.5", "1,500 GB", "1,2,3G", "1.2.3G", "1e9", "101%", "8 GiBs", "8iB",
                           "1 2", "99999999999TiB", "99999999999999999999999", "25GB/s"}) {
    EXPECT_EQ(parse_size(text), std::nullopt) << text;
  }
}

TEST(SizeTest, ReadsOtherSpacesAndADecimalComma) {
  for (const char* text : {"1.5\u00a0GB", "1,5 GB", "\u00a01,50\u202fgb\u2009"}) {
    EXPECT_EQ(parse_size(text).value().bytes, 1'500'000'000) << text;
  }
}

TEST(SizeTest, ReadsRates) {
  EXPECT_EQ(parse_rate("25GB/s"), 25e9);
  EXPECT_EQ(parse_rate("1 MiB/S"), kMiB);
  for (const char* text : {"0GB/s", "40%", "fast", "25GB/h"}) EXPECT_EQ(parse_rate(text), std::nullopt) << text;
}

TEST_F(ConfigTest, ReadsEveryKey) {
  const Config expected{
      .model = {folder_.path() / "m.gguf", 4096, "/etc/t.jinja", "mine"},
      .gpu = {std::vector{1, 0}, bytes(20 * kGiB), std::vector{40, 0}, bytes(kGiB), 25e9},
      .cpu = {8, "avx2"},
      .experts = {bytes(0), {.kind = Size::Kind::kShare, .share = 0.5}, "mmap"},
      .kv = {"q8_0", bytes(1'000'000), bytes(kGiB), bytes(2000), "/kv", "threads"},
      .server = {"0.0.0.0", 9000, 4, {"secret"}, {"https://a.example", "*"}, 10, 0.5},
      .sampling =
          {.temperature = 0, .top_k = 20, .top_p = 0.8, .presence_penalty = -1, .max_tokens = 99, .thinking = "off"},
  };
  EXPECT_EQ(from_file(R"(
    model = { path = "m.gguf", context = 4096, chat_template = "/etc/t.jinja", name = "mine" }
    cpu.threads = 8
    cpu.isa = "AVX2"
    [gpu]
    devices = [1, 0]
    memory = "20GiB"
    layers = [40, 0]
    dense = "1GiB"
    link = "25GB/s"
    [experts]
    vram = 0
    host = "50%"
    mode = "mmap"
    [kv]
    type = "q8_0"
    vram = 1_000_000
    host = "1G"
    disk = "2KB"
    dir = "/kv"
    io = "threads"
    [server]
    host = "0.0.0.0"
    port = 9000
    parallel = 4
    api_key = "secret"
    allowed_origins = ["https://A.example/", "*"]
    client_timeout = 10
    heartbeat = 0.5
    [sampling]
    temperature = 0
    top_k = 20
    top_p = 0.8
    min_p = "auto"
    presence_penalty = -1
    max_tokens = 99
    thinking = false
  )"),
            expected);
}

TEST_F(ConfigTest, ThePrintedFileReadsBackAsTheDefaults) {
  for (const char* cache : {static_cast<const char*>(nullptr), "/a \"quoted\" cache"}) {
    const Environment xdg("XDG_CACHE_HOME", cache);
    EXPECT_EQ(from_file(default_config_text()), load_config({}, {}));
  }
}

TEST_F(ConfigTest, PathsFollowTheEnvironment) {
  const Environment home("HOME", "/home/u");
  const Environment relative("XDG_CACHE_HOME", "not/absolute");
  EXPECT_EQ(from_file("").kv.dir, "/home/u/.cache/moraine/kv");
  const Environment absolute("XDG_CACHE_HOME", "/fast");
  EXPECT_EQ(from_file("").kv.dir, "/fast/moraine/kv");
  EXPECT_EQ(from_file("model.path = '~/m.gguf'").model.path, "/home/u/m.gguf");
  EXPECT_EQ(from_file("model.path = 'hf:org/repo'").model.path, "hf:org/repo");
  EXPECT_EQ(from_file("", {"model.path=m.gguf"}).model.path, "m.gguf");
}

TEST_F(ConfigTest, LaterSettingsWin) {
  EXPECT_EQ(from_file("cpu.threads = 2", {"cpu.threads=3", "cpu.threads = 4"}).cpu.threads, 4);
  EXPECT_EQ(from_file("cpu.threads = 2", {"cpu.threads=auto"}).cpu.threads, std::nullopt);
}

TEST_F(ConfigTest, ASettingIsTomlOrElseAString) {
  EXPECT_EQ(with("kv.host=1GiB").kv.host, bytes(kGiB));
  EXPECT_EQ(with("kv.host=\"1GiB\"").kv.host, bytes(kGiB));
  for (const std::string key : {"12345", "true", "a=b#c", "1 # not a comment", "[abc]", "a,b"}) {
    EXPECT_EQ(with("server.api_key=" + key).server.api_keys, std::vector{key});
  }
  for (const std::string devices : {"[\"emulated\"]", "[emulated]", "emulated"}) {
    EXPECT_THAT(with("gpu.devices=" + devices).gpu.devices, Optional(ElementsAre(Config::Gpu::kEmulated)));
  }
  EXPECT_THAT(with("gpu.devices=none").gpu.devices, Optional(IsEmpty()));
}

TEST_F(ConfigTest, TheApiKeyMayBeAList) {
  for (const std::string keys : {R"(["one", "two", "one"])", "[one, two]"}) {
    EXPECT_THAT(with("server.api_key=" + keys).server.api_keys, ElementsAre("one", "two"));
  }
  EXPECT_THAT(with("server.api_key=").server.api_keys, IsEmpty());
  EXPECT_THAT(from_file("server.api_key = []").server.api_keys, IsEmpty());
}

TEST_F(ConfigTest, AnUnknownKeyGetsItsLineAndTheNearestKey) {
  EXPECT_THAT(reading("[kv]\n\nvarm = 0\nalso = 1"), IsRefused("moraine.toml", "line 3", "'kv.varm'", "kv.vram"));
  EXPECT_THAT(reading("[expert]\nvram = 0"), IsRefused("line 2", "experts.vram"));
  EXPECT_THAT(reading("port = 1"), IsRefused("server.port"));
  EXPECT_THAT(reading("[gpu]\nthreads = 1"), IsRefused("cpu.threads"));
  EXPECT_THAT(reading("[server]\ncontext = 1"), IsRefused("model.context"));
  EXPECT_THAT(reading("model = 'm.gguf'"), IsRefused("model.path"));
  EXPECT_THAT(reading("[kv]\n[sever]"), IsRefused("line 2", "'sever'", "server."));
  EXPECT_THAT([] { with("KV.Host=1"); }, IsRefused("--set", "kv.host"));
  EXPECT_THAT([] { with("kv.host"); }, IsRefused("KEY=VALUE"));
}

TEST_F(ConfigTest, ABadValueGetsWhatWasFoundAndExpected) {
  EXPECT_THAT(reading("[server]\nport = 70000"), IsRefused("line 2", "server.port", "70000", "0 to 65535"));
  EXPECT_THAT(reading("kv.host = 'lots'"), IsRefused("kv.host", "'lots'", "512MiB"));
  EXPECT_THAT(reading("cpu.isa = 'sse'"), IsRefused("'sse'", "avx512"));
  for (const std::string setting : {"kv.vram=-1",
                                    "kv.vram=1.5",
                                    "cpu.threads=0",
                                    "cpu.threads=true",
                                    "model.context=4294967297",
                                    "gpu.link=0",
                                    "server.parallel=257",
                                    "server.heartbeat=0",
                                    "server.client_timeout=nan",
                                    "server.host=",
                                    "gpu.devices=[0, 0]",
                                    "gpu.devices=[-1]",
                                    "gpu.devices=[0, 'emulated']",
                                    "server.allowed_origins=['example.com']",
                                    "server.allowed_origins=['http://a/b']",
                                    "cpu.threads=1\nx=2",
                                    "sampling.top_k=1.5",
                                    "sampling.top_p=2",
                                    "sampling.temperature=nan",
                                    "sampling.max_tokens=0",
                                    "sampling.thinking=1",
                                    "model.name=",
                                    "server.api_key=['a', '']"}) {
    EXPECT_THAT([&] { with(setting); }, IsRefused(setting.substr(0, setting.find('=')), "expected")) << setting;
  }
}

TEST_F(ConfigTest, TheApiKeyStaysOutOfErrors) {
  for (const char* text : {"server.api_key = 123456", "server.api_key = \"123456"}) {
    EXPECT_THAT(reading(text), testing::ThrowsMessage<Error>(AllOf(HasSubstr("api_key"), Not(HasSubstr("123456")))));
  }
}

TEST_F(ConfigTest, ReadsFilesAsWindowsSavesThem) {
  EXPECT_EQ(from_file("\xef\xbb\xbf[cpu]\r\nthreads = 3\r\n").cpu.threads, 3);
  EXPECT_THAT(reading(std::string("[\0c\0", 4)), IsRefused("line 1", "invalid TOML"));
  EXPECT_THAT(reading(std::string("\xff\xfe\n\0[", 5)), IsRefused("line 2", "UTF-16"));
  EXPECT_THAT(reading("[kv]\r\nhost = 8GiB\r\n"), IsRefused("line 2", "'host'", "quotes"));
}

TEST_F(ConfigTest, DamagedFilesLoadOrFailWithOneLine) {
  constexpr std::string_view kNoise = "[]{}=\"'.,#\\\n\r 019eE+-_:Tx%\x80\xff";
  const std::string sample = "[gpu]\ndevices = [0, 1]\nlink = \"25GB/s\"\n[kv]\nhost = 1_000\n[server]\nport = 80\n";
  std::mt19937 random(7);
  int refused = 0;
  for (int round = 0; round < 1000; ++round) {
    std::string text = sample;
    for (int edits = 1 + round % 4; edits > 0; --edits) {
      text.replace(random() % text.size(), random() % 3, random() % 3, kNoise[random() % kNoise.size()]);
    }
    try {
      from_file(text);
    } catch (const Error& error) {
      ++refused;
      ASSERT_EQ(error.fault(), Fault::kBadInput);
      ASSERT_THAT(error.what(), AllOf(HasSubstr("moraine.toml' line "), Not(HasSubstr("\n")))) << text;
    }
  }
  EXPECT_GT(refused, 500);
}

}  // namespace
}  // namespace moraine::config_test
