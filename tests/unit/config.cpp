#include <string>
#include <tuple>

#include <hvcore/config.hpp>

#include "support/catch.hpp"
#include "support/expect.hpp"
#include "support/scoped_environment.hpp"

namespace {

hvcore::config config_with(const char* name, const char* value) {
  const test::scoped_environment variables{{name, value}};
  return {};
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
  const auto expect_refused = [](const hvcore::config& settings, const char* name) {
    const auto check = [&] { hvcore::detail::check(settings); };
    CHECK_NOTHROW(test::expect_error<hvcore::usage_error>(check, {name}));
  };
  expect_refused({.chunk_size = 8}, "HVCORE_CHUNK_SIZE");
  expect_refused({.cache_capacity = hvcore::max_cache_capacity + 1}, "HVCORE_CACHE_CAPACITY");
  expect_refused({.max_pending = 0}, "HVCORE_MAX_PENDING");
  expect_refused({.timeout = hvcore::seconds(-1)}, "HVCORE_TIMEOUT");
}
