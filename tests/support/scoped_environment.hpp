// Sets environment variables for the length of a scope.
#pragma once

#include <cstdlib>
#include <initializer_list>
#include <string>
#include <utility>
#include <vector>

namespace test {

// NOLINTBEGIN(concurrency-mt-unsafe): tests set variables while they have one thread.

/// The destructor unsets the variables. It does not restore earlier values.
class scoped_environment {
 public:
  scoped_environment(std::initializer_list<std::pair<const char*, std::string>> variables) {
    for (const auto& [name, value] : variables) {
      ::setenv(name, value.c_str(), 1);
      names_.push_back(name);
    }
  }

  scoped_environment(const scoped_environment&) = delete;
  scoped_environment& operator=(const scoped_environment&) = delete;

  ~scoped_environment() {
    for (const char* name : names_) {
      ::unsetenv(name);
    }
  }

 private:
  std::vector<const char*> names_;
};

// NOLINTEND(concurrency-mt-unsafe)

}  // namespace test
