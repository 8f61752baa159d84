// Tests the table of settings, and how environment variables are read.

#include <cctype>
#include <fstream>
#include <iterator>
#include <string>
#include <tuple>

#include <hvcore/config.hpp>
#include <hvcore/detail/settings/setting.hpp>

#include "support/catch.hpp"
#include "support/expect.hpp"
#include "support/scoped_environment.hpp"

namespace {

hvcore::config config_with(const char* name, const char* value) {
  const test::scoped_environment variables{{name, value}};
  return {};
}

/// Returns the contents of a file of the repository.
std::string source_file(const char* path) {
  std::ifstream file(std::string(HVCORE_TEST_SOURCE_DIR) + "/" + path);
  REQUIRE(file.is_open());
  return {std::istreambuf_iterator<char>(file), {}};
}

bool mentions(const std::string& text, const std::string& part) {
  return text.find(part) != std::string::npos;
}

}  // namespace

TEST_CASE("sizes are read as people type them") {
  const char* text = GENERATE("67108864", "64M", "64m", " 64 MiB ", "64MB\r", "\"64M\"", "65536k",
                              "0.0625G", "67108864.0", "+64M");
  CHECK(config_with("HVCORE_FUSION_THRESHOLD", text).fusion_threshold == 64 << 20);
}

TEST_CASE("times are read as people type them") {
  const char* text = GENERATE("90", "90s", "1.5min", "90000 MS", "'90'", "9e1", "90 seconds");
  CHECK(config_with("HVCORE_TIMEOUT", text).timeout.count() == 90);
}

TEST_CASE("switches are read as people type them") {
  for (const char* text : {"0", "false", "OFF", "No\r\n"}) {
    CHECK(!config_with("HVCORE_BACKGROUND_THREAD", text).background_thread);
  }
  for (const char* text : {"1", "True", "on", "YES", ""}) {
    CHECK(config_with("HVCORE_BACKGROUND_THREAD", text).background_thread);
  }
}

TEST_CASE("a malformed variable is named, with its value") {
  const auto given = GENERATE(table<const char*, const char*>({
      {"HVCORE_FUSION_THRESHOLD", "lots"},
      {"HVCORE_FUSION_THRESHOLD", "-1"},
      {"HVCORE_FUSION_THRESHOLD", "1,024"},
      {"HVCORE_FUSION_THRESHOLD", "1e30"},
      {"HVCORE_CACHE_CAPACITY", "1.5"},
      {"HVCORE_TIMEOUT", "nan"},
      {"HVCORE_TIMEOUT", "1,5"},
      {"HVCORE_TIMEOUT", "5 weeks"},
      {"HVCORE_BACKGROUND_THREAD", "on yes"},
      {"HOROVOD_LOG_LEVEL", "loud"},
      {"HOROVOD_AUTOTUNE", "often"},
  }));
  const char* const name = std::get<0>(given);
  const char* const value = std::get<1>(given);
  const auto read = [&] { return config_with(name, value); };
  CHECK_NOTHROW(test::expect_error<hvcore::usage_error>(read, {name, value, "expected"}));
}

TEST_CASE("Horovod's variables are honoured, unless hvcore's are set") {
  const test::scoped_environment horovod{{"HOROVOD_FUSION_THRESHOLD", "4096"},
                                         {"HOROVOD_CACHE_CAPACITY", "7"},
                                         {"HOROVOD_CYCLE_TIME", "250"},
                                         {"HOROVOD_STALL_CHECK_TIME_SECONDS", "5"},
                                         {"HOROVOD_STALL_SHUTDOWN_TIME_SECONDS", "0"},
                                         {"HOROVOD_LOG_LEVEL", "DEBUG"},
                                         {"HOROVOD_TIMELINE", "DYNAMIC"}};
  const hvcore::config settings;
  CHECK(settings.fusion_threshold == 4096);
  CHECK(settings.cache_capacity == 7);
  CHECK(settings.background_delay.count() == 0.25);
  CHECK(settings.stall_warning.count() == 5);
  CHECK(settings.timeout.count() == 0);
  CHECK(settings.log_level == hvcore::log_level::info);
  CHECK(settings.timeline.empty());
  CHECK(config_with("HVCORE_CACHE_CAPACITY", "9").cache_capacity == 9);
  CHECK(config_with("HOROVOD_STALL_CHECK_DISABLE", "1").stall_warning.count() == 0);
}

TEST_CASE("a field that is given does not read its variable") {
  const test::scoped_environment variables{{"HVCORE_TIMEOUT", "soon"}};
  CHECK(hvcore::config{.timeout = std::chrono::minutes(1)}.timeout.count() == 60);
}

TEST_CASE("a setting out of range is named") {
  const auto expect_rejected = [](const hvcore::config& settings, const char* name) {
    const auto check = [&] { hvcore::detail::check(settings); };
    CHECK_NOTHROW(test::expect_error<hvcore::usage_error>(check, {name}));
  };
  expect_rejected({.chunk_size = 8}, "HVCORE_CHUNK_SIZE");
  expect_rejected({.cache_capacity = hvcore::max_cache_capacity + 1}, "HVCORE_CACHE_CAPACITY");
  expect_rejected({.max_pending = 0}, "HVCORE_MAX_PENDING");
  expect_rejected({.timeout = hvcore::seconds(-1)}, "HVCORE_TIMEOUT");
}

TEST_CASE("each setting has its documented default") {
  const hvcore::config settings;
  CHECK(settings.fusion_threshold == 128 << 20);
  CHECK(settings.chunk_size == 0);
  CHECK(!settings.autotune);
  CHECK(settings.cache_capacity == 4096);
  CHECK(settings.max_pending == 1'048'576);
  CHECK(settings.stall_warning.count() == 60);
  CHECK(settings.timeout.count() == 1800);
  CHECK(settings.start_timeout.count() == 300);
  CHECK(settings.background_thread);
  CHECK(settings.background_delay.count() == 0.001);
  CHECK(!settings.average_over_joined);
  CHECK(settings.timeline.empty());
  CHECK(settings.log_level == hvcore::log_level::warning);
  CHECK_NOTHROW(hvcore::detail::check(settings));
}

TEST_CASE("each log level is read by its name") {
  using enum hvcore::log_level;
  CHECK(config_with("HVCORE_LOG_LEVEL", "info").log_level == info);
  CHECK(config_with("HVCORE_LOG_LEVEL", "Warning").log_level == warning);
  CHECK(config_with("HVCORE_LOG_LEVEL", "ERROR").log_level == error);
  CHECK(config_with("HVCORE_LOG_LEVEL", "off").log_level == off);
}

TEST_CASE("each setting's variable is its name in capitals, and is not reported as misspelt") {
  for (const hvcore::detail::setting& row : hvcore::detail::all_settings()) {
    std::string expected = "HVCORE_";
    for (const char letter : std::string_view(row.name)) {
      expected += static_cast<char>(std::toupper(letter));
    }
    CHECK(row.variables.own == expected);

    const test::scoped_environment spelt{{expected.c_str(), "1"}};
    CHECK(hvcore::detail::unknown_variable().empty());
    const std::string too_short = expected.substr(0, expected.size() - 1);
    const test::scoped_environment misspelt{{too_short.c_str(), "1"}};
    CHECK(hvcore::detail::unknown_variable() == too_short);
  }
}

TEST_CASE("each setting is in the manual and in Python's type stubs") {
  const std::string manual = source_file("docs/configuration.md");
  const std::string stubs = source_file("python/hvcore/_core.pyi");
  const std::size_t start = stubs.find("class Config:");
  REQUIRE(start != std::string::npos);
  const std::string config_stub = stubs.substr(start, stubs.find("\nclass ", start) - start);

  for (const hvcore::detail::setting& row : hvcore::detail::all_settings()) {
    const std::string name = row.name;
    CAPTURE(name);
    CHECK(mentions(manual, "\n| `" + name + "`"));
    // Python sets the log level only through its variable.
    const bool is_in_python = row.format.get_if<hvcore::detail::level_format>() == nullptr;
    CHECK(mentions(config_stub, "\n    " + name + ": ") == is_in_python);
  }
}
