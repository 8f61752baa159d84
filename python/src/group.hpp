// A group of ranks that a Python program describes itself. hvcore/_group.py fills it in.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <string>
#include <utility>
#include <vector>

#include <hvcore/detail/bootstrap/network_group.hpp>

namespace hvcore::python {

namespace nb = nanobind;

struct named_group {
  named_group(int rank, int size, std::string job, std::string address)
      : members{.rank = rank, .size = size, .job = std::move(job), .address = std::move(address)} {}

  /// The result refers to this object until the backend has connected. It does not need the GIL.
  [[nodiscard]] network_group for_backend() const {
    network_group made = members;
    if (allgather.is_valid()) {
      made.allgather = [this](const std::string& own) { return call_allgather(own); };
    }
    return made;
  }

  network_group members;
  nb::object allgather;
  bool is_one_host = false;
  std::vector<int> world_ranks;  ///< See group_origin.

 private:
  [[nodiscard]] std::vector<std::string> call_allgather(const std::string& own) const {
    const nb::gil_scoped_acquire locked;
    std::vector<std::string> all;
    for (const nb::handle each : allgather(nb::bytes(own.data(), own.size()))) {
      const auto bytes = nb::cast<nb::bytes>(each);
      all.emplace_back(bytes.c_str(), bytes.size());
    }
    return all;
  }
};

inline void bind_group(nb::module_& module) {
  using self = named_group;
  nb::class_<self>(module, "Group")
      .def(nb::init<int, int, std::string, std::string>())
      .def_prop_rw(
          "job", [](const self& group) { return group.members.job; },
          [](self& group, std::string job) { group.members.job = std::move(job); })
      .def_prop_rw(
          "interface", [](const self& group) { return group.members.interface; },
          [](self& group, std::string name) { group.members.interface = std::move(name); })
      .def_rw("allgather", &self::allgather)
      .def_rw("is_one_host", &self::is_one_host)
      .def_rw("world_ranks", &self::world_ranks);
}

}  // namespace hvcore::python
