#pragma once

#include <getopt.h>

#include <array>
#include <charconv>
#include <cstddef>
#include <filesystem>
#include <stdexcept>
#include <string>
#include <string_view>

#include <hvcore/compression.hpp>

namespace fashion {

inline constexpr const char* usage = R"(usage: fashion_mnist [OPTION]...
  --ranks N          start N ranks on this host; otherwise join the launcher's, or run alone
  --data DIR         where the four data files are, gzipped or not
  --checkpoints DIR  save progress there, and resume from it
  --epochs N         passes over the data (5)
  --batch N          examples in a step, over all ranks (120)
  --steps N          stop after N steps, and print the loss of each
  --int8             send gradients between hosts in 8 bits
If a rank is lost the others carry on, unless mpirun started them.
With HVCORE_GROWTH, ranks can also be added and removed while it trains.)";

struct options {
  std::filesystem::path data = "/usr/share/datasets/fashion-mnist";
  std::filesystem::path checkpoints;
  int ranks = 0;
  bool help = false;
  int epochs = 5;
  int batch = 120;
  int steps = 0;
  hvcore::compression compression = hvcore::compression::none;
};

inline int positive_number(const std::string& flag, std::string_view text) {
  int number = 0;
  const char* const end = text.data() + text.size();
  if (std::from_chars(text.data(), end, number).ptr != end || number < 1) {
    throw std::invalid_argument(flag + " is '" + std::string(text) + "'; expected a number from 1");
  }
  return number;
}

inline options parse_options(int argc, char** argv) {
  constexpr std::array<::option, 9> known{{{"ranks", required_argument, nullptr, 'r'},
                                           {"checkpoints", required_argument, nullptr, 'c'},
                                           {"data", required_argument, nullptr, 'd'},
                                           {"epochs", required_argument, nullptr, 'e'},
                                           {"batch", required_argument, nullptr, 'b'},
                                           {"steps", required_argument, nullptr, 's'},
                                           {"int8", no_argument, nullptr, '8'},
                                           {"help", no_argument, nullptr, 'h'}}};
  options chosen;
  // NOLINTNEXTLINE(concurrency-mt-unsafe): the program has not yet started a thread.
  for (int flag = 0; (flag = ::getopt_long(argc, argv, "h", known.data(), nullptr)) != -1;) {
    switch (flag) {
      case 'r':
        chosen.ranks = positive_number("--ranks", optarg);
        break;
      case 'c':
        chosen.checkpoints = optarg;
        break;
      case 'd':
        chosen.data = optarg;
        break;
      case 'e':
        chosen.epochs = positive_number("--epochs", optarg);
        break;
      case 'b':
        chosen.batch = positive_number("--batch", optarg);
        break;
      case 's':
        chosen.steps = positive_number("--steps", optarg);
        break;
      case '8':
        chosen.compression = hvcore::compression::int8;
        break;
      case 'h':
        chosen.help = true;
        break;
      default:
        throw std::invalid_argument(usage);
    }
  }
  if (optind != argc) {
    throw std::invalid_argument("unexpected argument '" + std::string(argv[optind]) + "'\n" +
                                usage);
  }
  return chosen;
}

}  // namespace fashion
