#include "cpu_network.hpp"
#include "program.hpp"

int main(int argc, char** argv) {
  return fashion::run_program(argc, argv, [](auto& comm, const fashion::job& work) {
    fashion::train<fashion::cpu_network>(comm, work);
  });
}
