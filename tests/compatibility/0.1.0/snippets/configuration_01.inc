const config settings{.stall_warning = std::chrono::seconds(10), .background_thread = false};
communicator<shm_backend> patient(settings);
