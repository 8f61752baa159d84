const auto to_stdout = [](log_level, std::string_view line) {
  std::puts(std::string(line).c_str());
};
communicator<shm_backend> logged({.log = to_stdout});
